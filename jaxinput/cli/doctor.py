"""`jaxinput doctor`."""

import contextlib
import math
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from jaxinput.cli.config_options import ConfigChoice, config_options
from jaxinput.cli.options import Data, data_options
from jaxinput.errors import ConfigError, printable

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from jaxinput.doctor.examination import Host
    from jaxinput.loading.loader import Loader

_SHAPES, _ROWS_A_DEVICE = 64, 16


@click.command("doctor")
@config_options(default="efficientdet_d0")
@data_options(required=False)
@click.option("--batch-size", type=click.IntRange(1), help="The global batch size; 16 a device by default.")
@click.option("--mesh", "axes", metavar="NAME=SIZE,...", help="As in data=64,model=4. By default one axis, data.")
@click.option("--distributed", is_flag=True, help="Call jax.distributed.initialize(). `jaxinput launch` implies it.")
def command(
    config: ConfigChoice, data: Data | None, batch_size: int | None, axes: str | None, distributed: bool
) -> None:
    """Examine every host of a pod, check that they build the same bytes, and say what to change.

    Run it on all hosts at once, with the CONFIG and the data of the training run. Without data, it draws pictures
    of shapes. The first host prints the report. The status is 1 if training would fail or be wrong.
    """
    import jax

    from jaxinput.doctor import advice, examination

    _join_cluster(distributed)
    mesh = _mesh(axes)
    with contextlib.ExitStack() as stack:
        hosts = examination.share(examination.examine(lambda: _loader(config, data, batch_size, mesh, stack)))
    problems = advice.problems(hosts)
    if jax.process_index() == 0:
        kind, shape = mesh.devices.flat[0].device_kind, dict(mesh.shape)
        lines = [f"{mesh.size} x {kind} on {len(hosts)} host{'s' * (len(hosts) > 1)}, as the mesh {shape}"]
        lines += [", ".join(" ".join(pair) for pair in hosts[0].versions.items()), "", *_table(hosts)]
        if work := hosts[0].work:
            lines += ["", f"{config.name}, {work.batch_size:,} rows a step, {'compact' if work.compact else 'dense'}."]
            lines += [f"All {len(hosts)} hosts build the same bytes."] * (len(hosts) > 1 and not problems)
        changes = advice.advice(hosts, jax.default_backend())
        for title, notes in (("Problems", problems), ("To change", changes)):
            lines += ["", f"{title}:", *(f"- {note}" for note in notes)] * bool(notes)
        lines += ["", "Nothing to change."] * (not problems and not changes)
        click.echo("\n".join(map(printable, lines)))
    if jax.distributed.is_initialized():
        jax.distributed.shutdown()  # It waits for all, so that no launcher ends the first host before it has printed.
    sys.exit(bool(problems))


def _join_cluster(distributed: bool) -> None:
    import jax

    if "JAXINPUT_NUM_PROCESSES" in os.environ:
        count, number = int(os.environ["JAXINPUT_NUM_PROCESSES"]), int(os.environ["JAXINPUT_PROCESS_ID"])
        jax.distributed.initialize(num_processes=count, process_id=number, cluster_detection_method="deactivate")
    elif distributed or os.environ.get("JAXINPUT_DISTRIBUTED") == "1":
        try:
            jax.distributed.initialize()
        except (ValueError, RuntimeError) as error:
            raise ConfigError(f"JAX cannot join a cluster here: {error}") from error


def _mesh(axes: str | None) -> "Mesh":
    import jax
    from jax.experimental import mesh_utils
    from jax.sharding import Mesh

    parts = [re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,9})\s*", part) for part in (axes or "").split(",")]
    sizes = {part[1]: int(part[2]) for part in parts if part} if axes else {"data": jax.device_count()}
    if len(sizes) < len(parts):
        raise click.BadParameter(f"{axes!r} is no list of distinct axes, as data=64,model=4.", param_hint="--mesh")
    if math.prod(sizes.values()) != jax.device_count():
        message = f"{sizes} has {math.prod(sizes.values())} devices, and JAX finds {jax.device_count()}."
        raise click.BadParameter(message, param_hint="--mesh")
    return Mesh(mesh_utils.create_device_mesh(tuple(sizes.values()), allow_split_physical_axes=True), tuple(sizes))


def _loader(
    choice: ConfigChoice, data: Data | None, batch_size: int | None, mesh: "Mesh", stack: contextlib.ExitStack
) -> "Loader":
    from jaxinput import Loader, write_shapes

    if data is None and choice.resolve(None).data is None:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="jaxinput-doctor-"))
        data = Data((str(write_shapes(os.path.join(folder, "shapes"), _SHAPES)),), {})
        if "JAXINPUT_CACHE" not in os.environ:  # Their index goes when they do.
            os.environ["JAXINPUT_CACHE"] = folder
            stack.callback(os.environ.pop, "JAXINPUT_CACHE")
    config = choice.resolve(data)
    options = {"global_batch_size": _ROWS_A_DEVICE * mesh.size, **config.loader_options, "sharding": mesh}
    options |= {"global_batch_size": batch_size} if batch_size else {}
    return Loader(config.open_source(), config.recipe, **options)


def _table(hosts: Sequence["Host"]) -> list[str]:
    from jaxinput.doctor.advice import building_rate

    rows = [["", "devices", "cores", "memory", "/dev/shm", "workers", "rows", "a read", "slowest", "building"]]
    rows[0] += ["transfer", ""]
    for host in hosts:
        sizes = [f"{size / 2**30:,.1f} GiB" for size in (host.memory, host.shared_bytes)]
        rows.append([host.name, str(host.devices), str(host.cores), *sizes])
        if work := host.work:
            rows[-1] += [f"{work.workers} x {work.threads}", str(work.rows)]
            rows[-1] += [f"{seconds * 1e3:,.1f} ms" for seconds in (work.read_seconds, work.slowest_read_seconds)]
            rows[-1] += [f"{rate:,.0f}/s" for rate in (building_rate(host, work), work.rows / work.transfer_seconds)]
            rows[-1] += [f"{work.batch_bytes / work.transfer_seconds / 1e9:,.1f} GB/s"]
    widths = [max(len(row[at]) for row in rows if at < len(row)) for at in range(len(rows[0]))]
    return ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=False)).rstrip() for row in rows]
