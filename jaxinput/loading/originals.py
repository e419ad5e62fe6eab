"""The way back from a batch to the original images. A batch carries no geometry: its records' warps are drawn again."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxinput import counters
from jaxinput.errors import ConfigError
from jaxinput.example import geometry_of, original_size, shape_of
from jaxinput.fields import STANDARD, Kind, Points
from jaxinput.loading.builder import Builder
from jaxinput.ops.box_formats import BoxFormat
from jaxinput.ops.warp import Warp, boxes_back, points_back
from jaxinput.parallel import parallel_map
from jaxinput.recipes.base import MODES
from jaxinput.transforms.base import Batch, Transform
from jaxinput.transforms.box_formats import format_of
from jaxinput.transforms.tracing import CLASSES, traced


class WayBack(NamedTuple):
    """What one row's transforms did."""

    warp: Warp
    #: That of the batch's boxes and points.
    form: BoxFormat
    kinds: Mapping[str, Kind]
    #: The user's transform that has changed classes, if one has.
    renumbered_by: str | None

    def boxes(self, boxes: np.ndarray) -> np.ndarray:
        """From the batch's form to (ymin, xmin, ymax, xmax) in the original's pixels."""
        return boxes_back(self.warp, self.form.boxes_to_pixels(boxes))

    def points(self, points: np.ndarray, field: str | None) -> np.ndarray:
        """Likewise, to (y, x)."""
        points = self.form.points_to_pixels(points)
        points = np.concatenate([points_back(self.warp, points[..., :2]), points[..., 2:]], axis=-1)
        if field is None:
            return points
        kind = self.kinds.get(field) or STANDARD.get(field)
        if not isinstance(kind, Points):
            raise ConfigError(f"field={field!r} names no field of points. Declare it in the recipe's fields=.")
        return kind.swapped(field, points) if np.linalg.det(self.warp.matrix) < 0 else points


def ways_back(builder: Builder, places: Iterable[tuple[int, int, int]]) -> list[WayBack]:
    """For each (record, step, row)."""
    every_step = _every_step(builder)
    list_of = functools.cache(lambda variant: traced(builder.transforms_of(variant)))

    def way_back(place: tuple[int, int, int]) -> WayBack:
        with counters.collecting():  # The repairs were counted when the batch was built.
            example = builder.run(*place, list_of(builder.variant(place[1])))
        geometry, where = geometry_of(example), builder.source.locate(place[0])
        if geometry.combined_by:
            raise ConfigError(f"{where}: {geometry.combined_by!r} has mixed in other images, so there is no way back.")
        for name, change in geometry.unexplained:
            if change != CLASSES:
                raise ConfigError(
                    f"{where}: The transform {name!r} {change} without a warp, so there is no way back to the original "
                    "image. Write it as a transforms.Geometric. If it corrects the dataset's boxes, do that in the "
                    "source; if it only changes their format, put it after PadInstances."
                )
        warp = functools.reduce(Warp.then, geometry.warps) if geometry.warps else None
        if warp is None:
            height, width = shape_of(example["image"])[:2] if "image" in example else shape_of(example["video"])[1:3]
            warp = Warp((height, width))
        if (original := original_size(example, warp.size)) != warp.size:
            warp = Warp.resize(original, warp.size).then(warp)
        renumbered_by = next((name for name, _ in geometry.unexplained), None)
        return WayBack(warp, format_of(every_step, example, warp.output_size), geometry.kinds, renumbered_by)

    return list(parallel_map(way_back, places, remote=builder.source.remote))


def to_original(
    builder: Builder,
    delivered: Sequence[tuple[Builder, int]],
    host_rows: np.ndarray,
    batch: Batch,
    boxes: Any,
    points: Any,
    *,
    field: str | None,
    step: int | None,
) -> Any:
    """See `Loader.to_original`."""
    if boxes is None and points is None:
        raise ConfigError("to_original was given nothing to take back. Pass boxes=, points= or both.")
    if boxes is not None:
        _check_form(builder)
    leading = (index := on_host(batch["index"])).shape
    boxes, points = _checked("boxes", boxes, leading, (4,)), _checked("points", points, leading, (2, 3))
    index, records = index.ravel(), index.ravel().tolist()
    valid = np.flatnonzero(index >= 0).tolist()
    if builder.options.mode == "train":
        rows = np.arange(len(index)) if len(index) == builder.plan.batch_size else host_rows
        builder, step = _step_of(index, rows, delivered if step is None else [(builder, step)])
        places = [(records[at], step, int(rows[at])) for at in valid]
    else:
        places = [(records[at], *builder.plan.place_of(records[at])) for at in valid]
    for at, way in zip(valid, ways_back(builder, places), strict=True):
        in_pixels = BoxFormat(way.form.order)
        if boxes is not None:
            boxes[at] = in_pixels.boxes_from_pixels(way.boxes(boxes[at]))
        if points is not None:
            points[at] = in_pixels.points_from_pixels(way.points(points[at], field))
    given = [each.reshape(*leading, *each.shape[1:]).astype(np.float32) for each in (boxes, points) if each is not None]
    return given[0] if len(given) == 1 else tuple(given)


def on_host(array: Any) -> np.ndarray:
    """The whole of an array with any sharding. For one that spans hosts, every host must call it."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        with jax.transfer_guard("allow"):
            return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(jax.device_get(array))


def _every_step(builder: Builder) -> list[Transform]:
    """Predictions have the form of the labelled modes' boxes, also where this mode has none."""
    return [each for mode in (builder.options.mode, *MODES) for each in builder.recipe.transforms(mode)]


def _check_form(builder: Builder) -> None:
    """Refuses boxes that may be a model's, in the form that it learns, or else the batch's, in another."""
    mode = builder.options.mode
    own, learnt = (format_of(steps, {}, (2, 2)) for steps in (builder.recipe.transforms(mode), _every_step(builder)))
    if mode != "predict" and own != learnt:
        raise ConfigError(
            f"The recipe converts boxes in another mode, but not in {mode} mode, so to_original cannot tell which "
            "form these have. End the lists alike: keep SSD's 'ground_truth', or give FormatBoxes to every mode."
        )


def _checked(name: str, values: Any, leading: tuple[int, ...], widths: tuple[int, ...]) -> np.ndarray | None:
    """A float64 copy with one leading axis."""
    if values is None:
        return None
    array = on_host(values).astype(np.float64)
    if array.shape[: len(leading)] != leading or array.ndim <= len(leading) or array.shape[-1] not in widths:
        wanted = ", ".join([*map(str, leading), "...", " or ".join(map(str, widths))])
        raise ConfigError(f"{name} must be [{wanted}], a row for each of the batch, not {list(array.shape)}.")
    return array.reshape(math.prod(leading), *array.shape[len(leading) :])


def _step_of(index: np.ndarray, rows: np.ndarray, candidates: Sequence[tuple[Builder, int]]) -> tuple[Builder, int]:
    """The one candidate that plans these records. With skipping, up to half of them may be substitutes."""
    found = {}
    for builder, step in list(candidates):
        step = 0 if builder.recipe.use_fake_data else step
        if len(rows) == len(index) and rows[-1] < builder.plan.batch_size:
            share = np.mean(builder.plan.records(step, rows) == index)
            if share == 1 or (builder.options.on_error == "skip" and (share >= 0.5 or len(candidates) == 1)):
                found[builder.plan.position(step, 0)] = builder, step
    if len(found) != 1:
        problem = "fits several of the latest steps" if found else "is not that of the given step or a recent one"
        raise ConfigError(f"The draws of training depend on the step, and this batch {problem}. Pass its step=.")
    return found.popitem()[1]
