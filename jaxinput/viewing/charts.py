"""The anchor-fit part of the page."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxinput.viewing.anchor_fit import AnchorFit, Group
from jaxinput.viewing.markup import Markup, tag

_MOST_POINTS = 4000
_CLASSES_OPEN = 12
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 640, 420, 56, 16, 10, 44


def fit_section(fit: AnchorFit) -> Markup:
    classes = [_groups("Class", fit.by_class[:_CLASSES_OPEN])]
    if rest := fit.by_class[_CLASSES_OPEN:]:
        classes.append(tag("details", tag("summary", f"{len(rest):,} more"), _groups("Class", rest)))
    most = max(*fit.positives.values(), 1e-9)
    levels = ([level, _bar(count / most, f"{count:,.1f}", "hit")] for level, count in fit.positives.items())
    return tag(
        "section",
        tag("h2", "Do the anchors fit?", tag("small", f"The boxes of {fit.examples:,} examples, after augmentation.")),
        tag(
            "div",
            _panel("Sizes and shapes", _legend(fit), _scatter(fit)),
            _panel("Suggested settings", _suggestions(fit)),
            class_="panels two",
        ),
        tag(
            "div",
            _panel("By size", _groups("Pixels", fit.by_size)),
            _panel("By class", classes),
            _panel("By level", _table(["Level", "Positive anchors an image"], levels)),
            class_="panels",
        ),
    )


def _panel(title: str, *content: Any) -> Markup:
    return tag("div", tag("h3", title), content, class_="panel")


def _legend(fit: AnchorFit) -> Markup:
    entries = {"hit": f"reaches IoU {fit.threshold:g}", "miss": "reaches no anchor", "anchor": "anchor"}
    return tag("p", (tag("span", tag("i", class_=key), text) for key, text in entries.items()), class_="legend")


def _scatter(fit: AnchorFit) -> Markup:
    """Size against aspect, both on scales of powers of two."""
    every = -(-len(fit.sides) // _MOST_POINTS)
    boxes, anchors = _size_and_aspect(fit.sides[::every]), _size_and_aspect(fit.anchor_sides)
    hit = fit.ious[::every] >= fit.threshold
    both = np.concatenate([boxes, anchors])
    low = np.array([max(math.floor(both[:, 0].min()), -1), -3])
    high = np.array([max(math.ceil(both[:, 0].max()), low[0] + 1), 3])
    corner, span = np.array([_LEFT, _HEIGHT - _BOTTOM]), np.array([_WIDTH - _LEFT - _RIGHT, _TOP + _BOTTOM - _HEIGHT])

    def placed(points: Any) -> list[list[float]]:
        return (corner + (np.clip(points, low, high) - low) / (high - low) * span).round(1).tolist()

    axes = []
    for power in range(low[0], high[0] + 1):
        ((x, y),) = placed([(power, low[1])])
        axes += [tag("path", d=f"M{x} {_TOP}V{y}"), tag("text", f"{2.0**power:g}", x=x, y=y + 17)]
    for power in range(low[1], high[1] + 1):
        ((x, y),) = placed([(low[0], power)])
        ratio = f"{2 ** max(power, 0)}:{2 ** max(-power, 0)}"
        axes += [tag("path", d=f"M{x} {y}H{_WIDTH - _RIGHT}"), tag("text", ratio, x=x - 18, y=y + 4)]
    axes += [
        tag("text", "size in pixels of the canvas (square root of the area)", x=_LEFT + span[0] / 2, y=_HEIGHT - 6),
        tag("text", "width : height", transform=f"translate(12 {_TOP - span[1] / 2}) rotate(-90)"),
    ]
    return tag(
        "svg",
        tag("g", axes, class_="axes"),
        tag("g", (tag("circle", cx=x, cy=y, r=2.2) for x, y in placed(boxes[hit])), class_="hit"),
        tag("g", (tag("circle", cx=x, cy=y, r=2.2) for x, y in placed(boxes[~hit])), class_="miss"),
        tag("path", d=(f"M{x} {y}m0-5 5 5-5 5-5-5z" for x, y in placed(anchors)), class_="anchor"),
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label="The sizes and shapes of the boxes and of the anchors",
    )


def _size_and_aspect(sides: np.ndarray) -> np.ndarray:
    height, width = np.log2(sides.clip(1e-3)).T
    return np.stack([(height + width) / 2, width - height], axis=1)


def _suggestions(fit: AnchorFit) -> list[Markup]:
    def entry(title: str, share: float, flags: str | None, kind: str) -> Markup:
        return tag(
            "div", tag("p", title), _bar(share, f"{share:.0%}", kind), flags and tag("code", flags), class_="choice"
        )

    entries = [entry(f"Now, with {fit.num_anchors:,} anchors", fit.matched_share, None, "now")]
    for each in fit.suggestions:
        factor = each.num_anchors / fit.num_anchors
        cost = "as many anchors" if factor == 1 else f"{round(factor, 1):g} times the anchors"
        entries.append(entry(f"With {cost}", each.matched_share, each.flags, "hit"))
    advice = (
        "The model must use the same anchors, and more of them cost time and memory. A larger image_size helps "
        "small objects too."
        if fit.suggestions
        else "No setting that was tried does clearly better."
    )
    note = (
        f"The share of the boxes that reach an anchor at IoU {fit.threshold:g}. Each of the others claims its best "
        "anchor, and so trains with one poor match."
    )
    return [tag("p", note, class_="note"), *entries, tag("p", advice, class_="note")]


def _groups(heading: str, groups: Sequence[Group]) -> Markup:
    rows = (
        [name, f"{boxes:,}", _bar(missed / boxes, f"{missed / boxes:.0%}", "miss")] for name, boxes, missed in groups
    )
    return _table([heading, "Boxes", "Reach no anchor"], rows)


def _table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> Markup:
    head = tag("tr", (tag("th", heading) for heading in headings))
    return tag("table", head, (tag("tr", (tag("td", cell) for cell in row)) for row in rows))


def _bar(share: float, text: str, kind: str) -> Markup:
    return tag("div", tag("div", tag("i", class_=kind, style=f"width:{share:.1%}")), tag("b", text), class_="bar")
