"""`jaxinput demo`."""

import contextlib
import os
import tempfile
import time

import click

from jaxinput.cli.config_options import ConfigChoice, batch_size_option, config_options
from jaxinput.cli.options import Data, data_options

_CPU_DEVICES = 8
_SHAPES = 128


@click.command("demo")
@config_options(default="efficientdet_d0")
@data_options(required=False)
@batch_size_option
@click.option("--steps", type=click.IntRange(1), default=200, help="How many batches to stream after the first.")
def command(config: ConfigChoice, data: Data | None, batch_size: int | None, steps: int) -> None:
    """Stream sharded batches, and print their fields and the rate.

    CONFIG is a preset or a YAML file, and efficientdet_d0 by default. Without data, it draws pictures of shapes.
    """
    import jax

    from jaxinput.sources.shapes import write_shapes

    # Only the CPU backend reads this, so real accelerators are used as they are.
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        jax.config.update("jax_num_cpu_devices", _CPU_DEVICES)
    with tempfile.TemporaryDirectory(prefix="jaxinput-demo-") as folder, contextlib.ExitStack() as stack:
        if data is None and config.resolve(None).data is None:
            click.echo(f"Drawing {_SHAPES} pictures of shapes. Pass --data PATH to use your own.")
            data = Data((str(write_shapes(os.path.join(folder, "shapes"), _SHAPES)),), {})
            if "JAXINPUT_CACHE" not in os.environ:  # Their index goes when they do.
                os.environ["JAXINPUT_CACHE"] = folder
                stack.callback(os.environ.pop, "JAXINPUT_CACHE")
        loader = config.loader(data, batch_size)
        click.echo(f"{config.name} on {len(loader.source):,} records. The first run compiles its kernels.")
        with iter(loader) as batches:
            batch = jax.block_until_ready(next(batches))
            devices = batch["valid"].sharding.device_set
            click.echo(f"\nA global batch on {len(devices)} {jax.default_backend().upper()} devices:")
            for key, array in sorted(batch.items()):
                shard = array.sharding.shard_shape(array.shape)
                click.echo(f"  {key:<20} {array.dtype.name:<9} {array.shape!s:<22} per device {shard}")
            start = time.perf_counter()
            for _, batch in zip(range(steps), batches, strict=False):
                jax.block_until_ready(batch)
            count, seconds = (batches.step - 1) * loader.global_batch_size, time.perf_counter() - start
        if count:
            click.echo(f"\n{count:,} images in {seconds:.1f} s: {count / seconds:,.0f} images/s.")
