"""Meshes of TPUs that are not there, and what the compiler says of a program for them."""

import functools
import math
import re

import jax
import numpy as np
from jax.experimental import mesh_utils, topologies
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

ONE_HOST = ["v5e:2x2", "v5p:2x2x1", "v6e:2x2", "tpu7x:2x2x1"]
FEW_HOSTS = ["v5e:4x4", "v5p:2x2x4", "v6e:4x8", "tpu7x:2x2x4"]
PODS = ["v5e:16x16", "v5p:4x8x8", "v6e:16x16", "tpu7x:4x8x8"]  # 256 chips each.
TOPOLOGIES = ONE_HOST + FEW_HOSTS + PODS
AXIS_TYPES = [AxisType.Auto, AxisType.Explicit]
#: Compiles a third faster. It is for checks that read no figure of memory or time.
LEAST_EFFORT = {"optimization_level": "O0", "memory_fitting_level": "O0"}
_COLLECTIVE = r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-\w+|ragged-all-to-all)(?:-start)?\("


@functools.cache
def devices_of(topology):
    return topologies.get_topology_desc(topology, "tpu").devices


def mesh_of(topology, axis_type=AxisType.Auto, model=None):
    devices = devices_of(topology)
    if model:  # `jax.make_mesh` will not split an axis of the torus.
        grid = mesh_utils.create_device_mesh((len(devices) // model, model), devices, allow_split_physical_axes=True)
        return Mesh(grid, ("data", "model"), (axis_type,) * 2)
    return jax.make_mesh((len(devices),), ("data",), (axis_type,), devices=devices)


def in_turn(number):
    """A topology and an axis type, such that 24 successive numbers go through all pairs."""
    return TOPOLOGIES[number * 5 % 12], AXIS_TYPES[(number + number // 12) % 2]


def compile_step(loader, spec, mesh, options=None):
    """A step that finishes a batch, keeps every field, and combines one with a parameter on `mesh`."""

    def step(weight, batch):
        batch = loader.finish(batch)
        return weight * batch["valid"], batch

    weight = jax.ShapeDtypeStruct((), np.float32, sharding=NamedSharding(mesh, PartitionSpec()))
    return jax.jit(step).lower(weight, spec).compile(options)


def collectives(compiled):
    return re.findall(_COLLECTIVE, compiled.as_text())


def gathered(compiled):
    """The most elements that one gather gives."""
    shapes = re.findall(r"= \w+\[([\d,]*)\]\S* gather\(", compiled.as_text())
    return max((math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes), default=0)


def large_orders(spec, formats):
    """The order of axes in which the device takes each field of over 1 MB a chip."""
    return {
        key: formats[key].layout.major_to_minor
        for key, each in spec.items()
        if math.prod(each.sharding.shard_shape(each.shape)) * each.dtype.itemsize > 1e6
    }
