"""The TPU compiler's estimates for finishing a preset's batch. It needs no TPU, but the `tpu-test` extra.

    unshare -n python benchmarks/tpu_compiler.py --data instances.json

Without a network, libtpu can ask no metadata server where it is.
"""

import math
import os
import re
import socket
import tempfile
import time

import click

import jaxinput
from jaxinput.cli.options import Data, data_options


@click.command(help=__doc__)
@data_options()
@click.option("--preset", default="retinanet", show_default=True)
@click.option("--topology", default="v5e:4x4", show_default=True)
@click.option("--rows", default=16, show_default=True, help="On each device.")
def main(data: Data, preset: str, topology: str, rows: int) -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise click.UsageError("Run this under `unshare -n`.")
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v5litepod-4")
    os.environ.update(TPU_WORKER_HOSTNAMES="localhost", TPU_LOG_DIR=tempfile.mkdtemp())
    import jax
    from jax.experimental import topologies

    devices = topologies.get_topology_desc(topology, "tpu").devices
    mesh = jax.make_mesh((len(devices),), ("data",), devices=devices)
    options = {"data": data.open(), "global_batch_size": rows * mesh.size, "sharding": mesh}
    for compact in (True, False):
        loader = jaxinput.load(preset, compact=compact, **options)
        loader.element_specs  # noqa: B018  (It learns the fields.)
        sent, start = loader.devices.sent_specs()[0], time.process_time()
        compiled = jax.jit(loader.devices.finish).lower(sent).compile()
        text, memory = compiled.as_text(), compiled.memory_analysis()
        cycles = sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', text)))
        click.echo(
            f"{'compact' if compact else 'dense'}: {memory.argument_size_in_bytes / 2**20:.0f} MiB sent, "
            f"{memory.temp_size_in_bytes / 2**20:.0f} MiB of temporaries, "
            f"{compiled.cost_analysis()['bytes accessed'] / 2**20:,.0f} MiB accessed, {cycles / 1e6:.1f} M cycles, "
            f"{text.count(' gather(')} gathers; compiled in {time.process_time() - start:.0f} s of CPU time"
        )
        for key, spec in sent.items():
            if math.prod(block := spec.sharding.shard_shape(spec.shape)) * spec.dtype.itemsize > 1e6:
                order = compiled.input_formats[0][0][key].layout.major_to_minor
                click.echo(f"  {key} {spec.dtype}{list(block)} has the order {order}")


if __name__ == "__main__":
    main()
