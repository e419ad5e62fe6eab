"""Searches a labeller's anchor settings for those that most boxes would reach."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxinput.transforms.default_boxes import LabelDefaultBoxes
from jaxinput.transforms.labels import Pyramid
from jaxinput.viewing.grids import Grids
from jaxinput.viewing.labellers import Canvas, Labeller

Settings = dict[str, Any]
#: Settings, how many times their finest grid is halved, and each box's best IoU under them.
_Candidate = tuple[Settings, int, np.ndarray]

_MOST_BOXES = 1500
_MOST_HALVINGS = 2
_ANCHOR_SCALES = (0.5, 0.75, 1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.0, 8.0, 12.0)


def best_settings(labeller: Labeller, canvas: Canvas, boxes: np.ndarray) -> list[Settings]:
    """The best changes at each cost, cheapest first: with the present grids, and with finer and finer ones."""
    boxes, step = boxes[:: -(-len(boxes) // _MOST_BOXES)], labeller.step
    ssd = isinstance(step, LabelDefaultBoxes)
    best: dict[tuple[int, bool], tuple[tuple[float, float], Settings]] = {}
    for settings, halvings, ious in _default_boxes(labeller, canvas, boxes) if ssd else _pyramids(step, boxes):
        changes = {name: value for name, value in settings.items() if value != getattr(step, name)}
        cost, score = (halvings, "num_scales" in changes), (float(np.mean(ious >= labeller.threshold)), ious.mean())
        if cost not in best or score > best[cost][0]:
            best[cost] = score, changes
    return [best[cost][1] for cost in sorted(best)]


def _pyramids(step: Pyramid, boxes: np.ndarray) -> Iterator[_Candidate]:
    lowest = min(max(step.min_level - _MOST_HALVINGS, 1), step.min_level)
    strides = 2.0 ** np.arange(lowest, step.max_level + 1)
    counts = dict.fromkeys([step.num_scales, max(step.num_scales, 3)])
    for aspects, count, scale in itertools.product(_aspect_lists(step, boxes), counts, _ANCHOR_SCALES):
        # A canvas of one cell at one level gives the shapes, in strides.
        cell = Pyramid(min_level=0, max_level=0, num_scales=count, aspect_ratios=aspects, anchor_scale=scale)
        shapes = Grids.of(cell.anchors_for((1, 1)), np.ones(4)).sides
        each = np.repeat(strides, len(shapes))[:, None].repeat(2, axis=1).astype(np.float32)
        grids = Grids(each * np.tile(shapes, (len(strides), 1)).astype(np.float32), each, np.full_like(each, np.inf))
        ious = grids.ious(boxes).reshape(len(strides), len(shapes), -1).max(axis=1)
        for level in range(lowest, step.min_level + 1):
            settings = {"min_level": level, "num_scales": count, "anchor_scale": scale, "aspect_ratios": aspects}
            yield settings, step.min_level - level, ious[level - lowest :].max(axis=0)


def _aspect_lists(step: Pyramid, boxes: np.ndarray) -> list[tuple[Any, ...]]:
    """The present aspects, and as many spread over those of the boxes, narrowly and widely."""
    sides, count = (boxes[:, 2:] - boxes[:, :2]).clip(1e-3), len(step.aspect_ratios)
    middles = (np.arange(count) + 0.5) / count
    lists = [step.aspect_ratios]
    for shares in (middles, (0.5 + 1.25 * (middles - 0.5)).clip(0.02, 0.98)):
        lists.append(tuple(float(f"{ratio:.2g}") for ratio in np.quantile(sides[:, 1] / sides[:, 0], shares)))
    return [each for each in dict.fromkeys(lists) if len(set(each)) == count or each is step.aspect_ratios]


def _default_boxes(labeller: Labeller, canvas: Canvas, boxes: np.ndarray) -> Iterator[_Candidate]:
    step: Any = labeller.step
    sizes = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1)) * step.image_size / np.sqrt(np.prod(canvas))
    smallest = sorted({step.scales[0], *np.quantile(sizes, [0.1, 0.2, 0.35, 0.5]).round().clip(2).tolist()})
    largest = sorted({step.scales[-1], *(np.quantile(sizes, [0.9, 1]) * 1.2).round().tolist()})
    for halvings, low, high in itertools.product(range(_MOST_HALVINGS + 1), smallest, largest):
        scales = tuple(np.geomspace(low, max(high, 2 * low), len(step.scales)).round(1).tolist())
        settings = {"scales": scales, "steps": tuple(max(each >> halvings, 1) for each in step.steps)}
        yield settings, halvings, Grids.of(*labeller.changed(settings).anchors(canvas)).ious(boxes).max(axis=0)
