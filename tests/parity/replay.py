"""Runs a recorded example through a `Loader`, with the recorded draws in place of random ones."""

import dataclasses
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxinput
from jaxinput.loading import seeds
from jaxinput.ops import boxes

BUNDLED = Path(__file__).parent / "recordings"


class Pinned:
    """A generator that gives the listed numbers."""

    def __init__(self, draws):
        self.draws = iter(draws)

    def random(self, size=None):
        return next(self.draws) if size is None else np.array([next(self.draws) for _ in range(size)])


def one_device():
    return NamedSharding(Mesh(np.array(jax.devices()[:1]), ("data",)), PartitionSpec("data"))


def recorded_example(shared, case, size, prefix=""):
    """The input of a case whose image is `size` pixels."""
    name = str(case[f"{prefix}file_name"])
    return {
        "image": (shared / "data/coco/images" / name).read_bytes(),
        "boxes": boxes.to_pixels(case[f"{prefix}in_boxes"].reshape(-1, 4), *size),
        "classes": case[f"{prefix}in_classes"],
        "is_crowd": case[f"{prefix}in_is_crowd"],
        "areas": case[f"{prefix}in_area"],
    }


def settings_of(kind, config):
    """The entries of a recorded config that are settings of the dataclass `kind`."""
    names = {field.name for field in dataclasses.fields(kind)}
    return {name: value for name, value in config.items() if name in names}


def replay(example, recipe, mode, draws):
    """The example's row of a batch. `draws` lists, by the name of a transform, the uniform numbers it gets."""
    real = seeds.generator

    def generator(*labels):
        return Pinned(draws[labels[-1]]) if labels[-1] in draws else real(*labels)

    loader = jaxinput.Loader([example], recipe, global_batch_size=1, mode=mode, sharding=one_device())
    with mock.patch.object(seeds, "generator", generator):
        return {key: value[0] for key, value in loader.batch_at(0, local=True).items()}
