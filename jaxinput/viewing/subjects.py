"""Cards from each thing that `show` takes: a step of a loader, a batch that the user holds, or a source's records."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxinput import counters
from jaxinput.errors import ConfigError, DataError
from jaxinput.loading.loader import Loader
from jaxinput.loading.originals import on_host
from jaxinput.source import Source
from jaxinput.transforms.base import BATCH_NAMES, Transform
from jaxinput.transforms.batch_mixing import MixRows
from jaxinput.transforms.batch_steps import Layout
from jaxinput.transforms.classification import ToBGR
from jaxinput.transforms.decode import Decode
from jaxinput.transforms.resizes import LimitSize
from jaxinput.transforms.text import PickCaption
from jaxinput.viewing import regions
from jaxinput.viewing.cards import LONGEST_SIDE, Card, card_of, labels_of
from jaxinput.viewing.labellers import class_names
from jaxinput.viewing.pictures import views
from jaxinput.viewing.rows import Fields, built_rows

_MAPS_AND_POINTS = ("label_map", "segment_map", "depth", "keypoints", "quads")
_LONGEST_CAPTION = 300


class Shown(NamedTuple):
    """
    Attributes:
        size: The count that `rows` are some of.
    """

    title: str
    rows: range
    size: int
    cards: list[Card]


def shown_step(loader: Loader, step: int, rows: range) -> Shown:
    size, found = loader.global_batch_size, built_rows(loader, step, rows)
    for mix in (each for each in loader.builder.transforms if isinstance(each, MixRows)):
        found = _mixed(mix, found, built_rows(loader, step, [size - 1 - row for row in rows]))
    cards = [_row_card(row, fields, loader, step) for row, fields in zip(rows, found, strict=True)]
    return Shown(f"Step {step:,}", rows, size, cards)


def plain_batch(batch: Mapping[str, Any], loader: Loader | None) -> Fields:
    """In NumPy, with the rows first and RGB last."""
    with contextlib.suppress(ConfigError):  # A compact loader's batch may have been finished already.
        batch = batch if loader is None else loader.finish(dict(batch))
    arrays = {key: on_host(value) for key, value in batch.items() if getattr(value, "ndim", 0)}
    if not arrays.keys() & {"images", "videos", "spectrograms"}:
        raise ConfigError(f"There are no images, videos or spectrograms to draw. The batch has: {', '.join(batch)}.")
    for each in reversed(loader.builder.transforms) if loader is not None else ():
        if isinstance(each, Layout):
            arrays = _without_layout(arrays, each)
        elif isinstance(each, ToBGR):
            arrays = each.finish(arrays)
    images, sizes = arrays.get("images", np.empty((0, 1, 1, 3))), {len(each) for each in arrays.values()}
    if len(sizes) > 1 or np.ndim(arrays.get("valid", 0)) > 1 or (images.ndim > 3 and images.shape[-1] > 4):
        raise ConfigError(
            "This batch is not laid out as [rows, height, width, channels]. Give its loader too, as in "
            "show(loader, batch); with microbatches, give the step in place of the batch."
        )
    return arrays


def shown_batch(arrays: Fields, loader: Loader | None, rows: range) -> Shown:
    cards = [_row_card(row, {key: value[row] for key, value in arrays.items()}, loader, None) for row in rows]
    return Shown("A batch", rows, len(next(iter(arrays.values()))), cards)


def shown_records(source: Source, rows: range) -> Shown:
    return Shown("Records", rows, len(source), [_record_card(source, index) for index in rows])


def _mixed(mix: MixRows, rows: Iterator[Fields], partners: Iterator[Fields]) -> Iterator[Fields]:
    for row, partner in zip(rows, partners, strict=True):
        pair = mix.finish({key: np.stack([row[key], partner[key]]) for key in row})
        yield {key: value[0] for key, value in pair.items()}


def _without_layout(arrays: Fields, layout: Layout) -> Fields:
    if layout.merge_rows:
        raise ConfigError("With merge_rows, a batch no longer tells its height. Give show the step in its place.")
    plain = dict(arrays)
    for key in filter(layout.touches, arrays):
        plain[key] = arrays[key].transpose(np.argsort(layout.axes(key, tuple(range(arrays[key].ndim)))))
    if (block := layout.space_to_depth) > 1:
        count, rows, columns, _ = plain["images"].shape
        blocks = plain["images"].reshape(count, rows, columns, block, block, -1).swapaxes(2, 3)
        plain["images"] = blocks.reshape(count, rows * block, columns * block, -1)
    return plain


def _blank(title: str, detail: str) -> Card:
    return Card(title=title, detail=detail, canvas=(4, 4), picture=Image.new("RGB", (4, 4), "#2a2e37"))


def _row_card(row: int, fields: Fields, loader: Loader | None, step: int | None) -> Card:
    if not fields.get("valid", True):
        return _blank(f"row {row}", "padding")
    if loader is None or "index" not in fields:
        return dataclasses.replace(_card(f"row {row}", fields, [], {}), where=f"row {row}")
    index, source, steps = int(fields["index"]), loader.source, loader.recipe.transforms(loader.mode)
    card = _card(f"row {row} · id {source.id_at(index)}", fields, steps, class_names(source, steps))
    prepared = loader.builder.transforms  # The recipe's own list would not ask the source for its captions.
    picks = [at for at, each in enumerate(prepared, 1) if isinstance(each, PickCaption)]
    if picks and step is not None:
        caption = loader.builder.run(index, 0 if loader.recipe.use_fake_data else step, row, prepared[: picks[-1]])
        card = _captioned(card, caption["caption"])
    return dataclasses.replace(card, where=source.locate(index))


def _record_card(source: Source, index: int) -> Card:
    """A record that cannot be read gets a card that says why."""
    title = f"record {index} · id {source.id_at(index)}"
    try:
        example = source[index]
        text = example.get("text")
        if "image" in example:
            example = Decode(masks=True, fields=_MAPS_AND_POINTS).map(example)
            with counters.collecting():
                example = LimitSize(max_side=LONGEST_SIDE).map(example)
        keys = example.keys() & {*BATCH_NAMES, "boxes", "classes", "masks", *_MAPS_AND_POINTS}
        fields = {BATCH_NAMES.get(key, key): np.asarray(example[key]) for key in keys}
        if "boxes" in fields:
            fields["boxes"] = fields["boxes"].reshape(-1, 4)
        card = _card(title, fields, [], source.class_names)
    except DataError as error:
        return _blank(title, str(error.at(source.locate(index))))
    card = _captioned(card, " | ".join(map(str, text)) if isinstance(text, list | tuple) else text) if text else card
    return dataclasses.replace(card, where=source.locate(index))


def _card(title: str, fields: Fields, steps: Sequence[Transform], names: Mapping[int, str]) -> Card:
    if np.ndim(fields.get("images", 0)) == 4:
        picture = views(fields, steps)
        canvas = picture.height, picture.width
        return Card(title=title, detail=labels_of(fields, names), canvas=canvas, picture=picture)
    fields, tags = regions.drawable(fields, steps, names)
    card = card_of(title, fields, steps, names)
    if "token_mask" in fields:
        card = _captioned(card, f"{np.count_nonzero(fields['token_mask'])} tokens")
    return card if card.tags else dataclasses.replace(card, tags=tags)


def _captioned(card: Card, text: Any) -> Card:
    return dataclasses.replace(card, detail=" · ".join(filter(None, [str(text)[:_LONGEST_CAPTION], card.detail])))
