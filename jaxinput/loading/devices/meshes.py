"""From what `sharding=` was given, and the mesh that is set, to `NamedSharding`s."""

import contextlib
from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxinput.errors import ConfigError

Sharding = NamedSharding | Mesh | PartitionSpec
Shardings = Sharding | Mapping[str, Sharding] | None

#: Given only a mesh, the batch is split over its axes of these names; or over all, if it has none of them.
BATCH_AXES = ("data", "batch", "dp", "fsdp", "replica")


def current_mesh() -> Mesh | None:
    """The mesh of `jax.set_mesh`."""
    mesh = jax.sharding.get_mesh()
    return None if mesh.empty else mesh


def named(sharding: Sharding | None) -> NamedSharding:
    if sharding is None:
        sharding = current_mesh() or Mesh(np.array(jax.devices()), ("data",))
    if isinstance(sharding, Mesh) and not sharding.empty:
        axes = tuple(name for name in sharding.axis_names if name in BATCH_AXES) or sharding.axis_names
        return NamedSharding(sharding, PartitionSpec(axes))
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
        return sharding
    if not isinstance(sharding, NamedSharding | PartitionSpec):
        raise ConfigError(
            f"sharding must be a Mesh, a PartitionSpec, a NamedSharding, or a dict of them by key, not {sharding!r}."
        )
    if (mesh := current_mesh()) is None:
        raise ConfigError(
            f"sharding={sharding} names no devices, and no mesh is set. Call jax.set_mesh(mesh) before making the "
            "loader, or give NamedSharding(mesh, spec)."
        )
    try:
        return sharding.update(mesh=mesh) if isinstance(sharding, NamedSharding) else NamedSharding(mesh, sharding)
    except Exception as error:  # An axis that is named twice has an error type of its own.
        raise ConfigError(f"sharding={sharding} does not fit the mesh {dict(mesh.shape)}: {error}") from None


def other_order(mesh: Mesh) -> str | None:
    """Why the program's arrays may well be on these devices in another order, which one computation cannot mix."""
    devices = list(mesh.devices.flat)
    if (current := current_mesh()) is not None:
        return "the mesh that has been set since is another" if list(current.devices.flat) != devices else None
    with contextlib.suppress(ValueError, NotImplementedError, AssertionError):  # It knows only whole slices.
        usual = jax.make_mesh((len(devices),), ("data",), devices=devices)
        if list(usual.devices.flat) != devices:
            return "jax.make_mesh would order them otherwise"
    return None
