"""NVIDIA DALI on CPU, doing EfficientDet-D0's and SSD-300's training work. See README.md."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
from nvidia.dali import fn, math, pipeline_def, tfrecord, types
from nvidia.dali.data_node import DataNode
from rounds import BATCH_SIZE, BOX_RECORDS, CORES, DALI_INDEX, NextBatch, serve

PREFETCH = 2
MEAN = [255 * value for value in (0.485, 0.456, 0.406)]
STD = [255 * value for value in (0.229, 0.224, 0.225)]
D0_SIZE = 512
SSD_SIZE = 300

Outputs = tuple[DataNode, DataNode, DataNode]


def _anchors(grid: int, step: float, shapes: list[tuple[float, float]]) -> np.ndarray:
    """[row, column, shape, 4] as (x, y, width, height), in the units of `step` and `shapes`."""
    centres = (np.arange(grid) + 0.5) * step
    cells = itertools.product(centres, centres, shapes)
    return np.reshape([(x, y, *shape) for y, x, shape in cells], (grid, grid, -1, 4))


def _corners(anchors: np.ndarray) -> list[float]:
    centre, half = anchors[:, :2], anchors[:, 2:] / 2
    return np.hstack([centre - half, centre + half]).ravel().tolist()


def d0_anchors() -> list[float]:
    """The 49,104 anchors, as fractions of the canvas."""
    levels = []
    for stride in 8, 16, 32, 64, 128:
        sides = [4 * stride * 2 ** (octave / 3) for octave in range(3)]
        shapes = [(side * ratio**0.5, side / ratio**0.5) for side in sides for ratio in (1, 2, 0.5)]
        levels.append(_anchors(D0_SIZE // stride, stride, shapes).reshape(-1, 4))
    return _corners(np.concatenate(levels) / D0_SIZE)


def ssd_anchors() -> list[float]:
    """The 8,732 default boxes, as fractions of the image."""
    sides = itertools.pairwise([21, 45, 99, 153, 207, 261, 315])
    ratios = [(2,), (2, 3), (2, 3), (2, 3), (2,), (2,)]
    levels = []
    for grid, step, (side, larger), level_ratios in zip(
        [38, 19, 10, 5, 3, 1], [8, 16, 32, 64, 100, 300], sides, ratios, strict=True
    ):
        shapes = [(side, side), ((side * larger) ** 0.5,) * 2]
        shapes += [(side * r**power, side / r**power) for r in level_ratios for power in (0.5, -0.5)]
        levels.append(_anchors(grid, step, shapes).transpose(2, 0, 1, 3).reshape(-1, 4))
    return _corners(np.clip(np.concatenate(levels) / SSD_SIZE, 0, 1))


def _read(records: Path) -> tuple[DataNode, DataNode, DataNode, DataNode]:
    """A JPEG, its (width, height), its boxes as (left, top, right, bottom) fractions, and their classes."""
    sides = [f"image/object/bbox/{side}" for side in ("xmin", "ymin", "xmax", "ymax")]
    record = fn.readers.tfrecord(
        path=str(records / BOX_RECORDS),
        index_path=str(records / DALI_INDEX),
        features={
            "image/encoded": tfrecord.FixedLenFeature((), tfrecord.string, ""),
            "image/width": tfrecord.FixedLenFeature((), tfrecord.int64, 0),
            "image/height": tfrecord.FixedLenFeature((), tfrecord.int64, 0),
            "image/object/class/label": tfrecord.VarLenFeature(tfrecord.int64, 0),
            **{side: tfrecord.VarLenFeature(tfrecord.float32, 0.0) for side in sides},
        },
        random_shuffle=True,
        initial_fill=64,
    )
    size = fn.cast(fn.stack(record["image/width"], record["image/height"]), dtype=types.FLOAT)
    boxes = fn.stack(*(record[side] for side in sides), axis=1)
    classes = fn.cast(record["image/object/class/label"], dtype=types.INT32)
    return record["image/encoded"], size, boxes, classes


def d0(records: Path) -> Outputs:
    jpeg, size, boxes, classes = _read(records)
    frame = fn.random.uniform(range=(0.1, 2.0)) * D0_SIZE
    scaled = math.max(math.floor(size * (frame / fn.reductions.max(size))), 1.0)
    visible = math.min(scaled, float(D0_SIZE))
    corner, _, boxes, classes = fn.random_bbox_crop(
        boxes,
        classes,
        input_shape=fn.cast(scaled, dtype=types.INT32),
        crop_shape=fn.cast(visible, dtype=types.INT32),
        bbox_layout="xyXY",
        allow_no_crop=False,
        bbox_prune_threshold=0.0,
    )
    # Only the part that lands on the canvas is decoded and resized.
    image = fn.decoders.image_slice(jpeg, corner / scaled, visible / scaled)
    image = fn.resize(image, resize_x=visible[0], resize_y=visible[1], antialias=False)
    flip = fn.random.coin_flip()
    image = fn.crop_mirror_normalize(
        image,
        crop=(D0_SIZE, D0_SIZE),
        crop_pos_x=fn.cast(flip, dtype=types.FLOAT),  # Keeps a mirrored picture at the left edge.
        crop_pos_y=0.0,
        out_of_bounds_policy="pad",
        mirror=flip,
        mean=MEAN,
        std=STD,
        output_layout="HWC",
    )
    boxes = fn.bb_flip(boxes, horizontal=flip, ltrb=True) * (fn.cat(visible, visible) / D0_SIZE)
    return image, *fn.box_encoder(boxes, classes, anchors=d0_anchors(), offset=True, scale=D0_SIZE)


def ssd(records: Path) -> Outputs:
    jpeg, _, boxes, classes = _read(records)
    corner, extent, boxes, classes = fn.random_bbox_crop(
        boxes,
        classes,
        aspect_ratio=(0.5, 2.0),
        scaling=(0.3, 1.0),
        thresholds=(0.0, 0.1, 0.3, 0.5, 0.7, 0.9),
        num_attempts=50,
        bbox_layout="xyXY",
    )
    image = fn.decoders.image_slice(jpeg, corner, extent)
    image = fn.resize(image, size=(SSD_SIZE, SSD_SIZE), antialias=False)
    image = fn.color_twist(
        image,
        brightness=fn.random.uniform(range=(0.875, 1.125)),
        contrast=fn.random.uniform(range=(0.5, 1.5)),
        saturation=fn.random.uniform(range=(0.5, 1.5)),
        hue=fn.random.uniform(range=(-18.0, 18.0)),
        dtype=types.FLOAT,
    )
    flip = fn.random.coin_flip()
    image = fn.crop_mirror_normalize(image, mirror=flip, mean=MEAN, std=STD, output_layout="HWC")
    boxes = fn.bb_flip(boxes, horizontal=flip, ltrb=True)
    return image, *fn.box_encoder(
        boxes, classes, anchors=ssd_anchors(), offset=True, scale=SSD_SIZE, stds=(0.1, 0.1, 0.2, 0.2)
    )


def start(graph: Callable[[Path], Outputs], records: Path) -> NextBatch:
    pipeline = pipeline_def(graph)(
        records,
        batch_size=BATCH_SIZE,
        num_threads=CORES,
        device_id=None,
        prefetch_queue_depth=PREFETCH,
        seed=0,
    )
    return pipeline.run


if __name__ == "__main__":
    serve({graph.__name__: functools.partial(start, graph) for graph in (d0, ssd)}, buffered_batches=PREFETCH)
