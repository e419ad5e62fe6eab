"""The report as one page: inline pictures, SVG marks, and layers that are switched by CSS alone."""

import base64
import io
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import NamedTuple

import numpy as np
from PIL import Image

from jaxinput.viewing.anchor_fit import NORMAL, AnchorFit
from jaxinput.viewing.cards import Card, Marks
from jaxinput.viewing.charts import fit_section
from jaxinput.viewing.markup import Markup, tag
from jaxinput.viewing.pictures import colour, legible
from jaxinput.viewing.subjects import Shown

_CARD_WIDTH = 300
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Heading(NamedTuple):
    title: str
    facts: Mapping[str, object]
    transforms: Sequence[str] = ()


def document(heading: Heading, content: str) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{heading.title} · jaxinput"),
    )
    return f"<!doctype html>\n{tag('html', head, tag('body', Markup(content), class_='jaxinput-page'), lang='en')}\n"


def body(heading: Heading, batches: Sequence[Shown], fit: AnchorFit | None) -> Markup:
    """Its styles reach nothing outside it, so it can sit in a notebook."""
    header = tag(
        "header",
        tag("p", "jaxinput show", class_="brand"),
        tag("h1", heading.title),
        tag("dl", (tag("div", tag("dt", name), tag("dd", value)) for name, value in heading.facts.items())),
        tag("ol", (tag("li", name) for name in heading.transforms), class_="steps"),
        fit and tag("p", tag("strong", fit.verdict), " ", fit.evidence, " ", NORMAL, class_=f"verdict {fit.grade}"),
    )
    return tag(
        "div",
        tag("style", Markup(resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8"))),
        header,
        tag(
            "div",
            _switches([card for batch in batches for card in batch.cards]),
            map(_batch, batches),
        ),
        fit and fit_section(fit),
        class_="jaxinput",
    )


def _switches(cards: Sequence[Card]) -> Markup | None:
    layers = {
        "boxes": ("Boxes", any(len(card.instances.boxes) for card in cards)),
        "names": ("Names", any(card.tags for card in cards)),
        "masks": ("Masks, maps and points", any(card.masks for card in cards)),
        "anchors": ("Matched anchors", any(len(card.anchors.boxes) for card in cards)),
        "targets": ("Decoded targets", any(len(card.targets.boxes) for card in cards)),
    }
    first = ["boxes"] if layers["boxes"][1] else layers
    switches = [
        tag("label", tag("input", type="checkbox", checked="" if key in first else None, value=key), text)
        for key, (text, present) in layers.items()
        if present
    ]
    return tag("div", switches, class_="switches") if switches else None


def _batch(batch: Shown) -> Markup:
    rows, size = batch.rows, batch.size
    which = f"All {size} rows" if len(rows) == size else f"{len(rows)} of {size:,} rows, from {rows[0]} to {rows[-1]}"
    return tag(
        "section",
        tag("h2", batch.title, tag("small", f"{which}. Click one to enlarge it.")),
        tag("div", map(_figure, batch.cards), class_="cards"),
    )


def _figure(card: Card) -> Markup:
    height, width = card.canvas
    marks = [_outlines(card.anchors, "anchors"), _outlines(card.instances, "boxes"), _outlines(card.targets, "targets")]
    names = (
        tag(
            "span",
            each.text,
            class_=("above " if len(card.instances.boxes) and each.top > 0.06 * height else "")
            + "crowded" * (not fits),
            style=f"top:{max(each.top, 0) / height:.2%};left:{max(each.left, 0) / width:.2%};background:{each.colour}",
        )
        for each, fits in zip(card.tags, legible(card.tags, _CARD_WIDTH / width), strict=True)
    )
    picture = tag(
        "div",
        tag("img", src=_data_url(card.picture, "jpeg"), alt=card.title),
        card.masks and tag("img", src=_data_url(card.masks, "png"), alt="", class_="masks"),
        tag("svg", marks, viewBox=f"0 0 {width} {height}", preserveAspectRatio="none"),
        tag("div", names, class_="names"),
        class_="picture",
        style=f"aspect-ratio:{width}/{height}",
    )
    caption = tag("figcaption", tag("b", card.title), tag("span", card.detail), tag("small", card.where))
    return tag("figure", picture, caption, tabindex=0)


def _outlines(marks: Marks, layer: str) -> Markup:
    paths = (
        tag(
            "path",
            d=(f"M{x:.1f} {y:.1f}H{right:.1f}V{bottom:.1f}H{x:.1f}Z" for y, x, bottom, right in boxes.tolist()),
            stroke=colour(number),
        )
        for number in np.unique(marks.classes).tolist()
        for boxes in [marks.boxes[marks.classes == number]]
    )
    return tag("g", paths, class_=layer)


def _data_url(picture: Image.Image, kind: str) -> str:
    file = io.BytesIO()
    picture.save(file, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
