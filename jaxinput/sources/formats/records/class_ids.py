"""The class rules for records, whose category list, if they have one, is kept apart from them."""

import dataclasses
from collections.abc import Mapping

from jaxinput.coco_classes import are_coco
from jaxinput.errors import DataError
from jaxinput.sources.discovery import classes
from jaxinput.sources.discovery.classes import ClassMap, ClassNames
from jaxinput.sources.discovery.label_map import LabelMap
from jaxinput.sources.discovery.listing import Listing, some
from jaxinput.sources.formats.records import layouts
from jaxinput.sources.formats.records.indexing import NO_LABEL
from jaxinput.sources.indexing.index_file import Index

_LABELS_FROM_ONE = "image/class/label"
_MOST_UNLISTED_CLASSES = 100_000


def resolve(
    listing: Listing,
    index: Index,
    *,
    declared: Mapping[int, str] | None = None,
    label_map: LabelMap | None = None,
    class_offset: int | None = None,
    class_names: ClassNames | None = None,
) -> tuple[ClassMap, ClassMap]:
    """The maps for `classes` and for `label`. The arguments go to `classes` if the records have objects."""
    facts, where = index.metadata, listing.name
    label_offset = -1 if facts["keys"].get("label") == _LABELS_FROM_ONE else 0
    if "label" in facts["fields"] and "boxes" not in facts["fields"]:
        if class_offset is None and label_offset and 0 in facts["labels"]:
            raise DataError(
                f"Records have the label 0, but {_LABELS_FROM_ONE!r} counts from 1, as in ImageNet. "
                "If these labels count from 0, pass class_offset=0, for every split alike.",
                where,
            )
        offset = label_offset if class_offset is None else class_offset
        declared = label_map.names if label_map else declared
        labels = _resolve(declared, dict(facts["label_texts"]), facts["labels"], where, offset, class_names, 0)
        return classes.resolve({}, where=where), labels

    texts, key = dict(facts["class_texts"]), facts["keys"].get("classes", "")
    labels = classes.resolve({}, where=where, used=facts["labels"], class_offset=label_offset, first=0)
    labels.pipeline_ids.setdefault(0, NO_LABEL)  # Where labels count from 1, 0 is background.
    if key == layouts.BY_TEXT:
        return _by_text(listing, texts, label_map, class_names), labels
    if label_map is not None:
        declared = _as_stored(listing, label_map, texts, class_offset)
    if class_offset is None and key.endswith("objects/label"):
        class_offset = 1  # TFDS counts from 0.
    if label_map is None and (shared := shared_ids(index, None)):
        listing.note(
            "class_names_differ",
            f"The records spell the class {shared[0][0]} in several ways: {some(shared[0][1])}. If those are different "
            "classes, pass keys={'classes': None} to go by the names.",
        )
    objects = _resolve(declared, texts, facts["classes"], where, class_offset, class_names, 1)
    if label_map is not None and class_names is None:
        advice = "Add it there, or pass label_map= or class_offset=."
        for number in objects.problems:
            objects.problems[number] = f"The class id {number} is not in {label_map.path}. {advice}"
    return objects, labels


def shared_ids(index: Index, label_map: LabelMap | None) -> list[tuple[int, list[str]]]:
    """The stored ids that the records give to several classes, with those classes' names."""
    ids = {name: key for key, name in label_map.spellings} if label_map else {}
    names: dict[int, list[str]] = {}
    for key, text in index.metadata.get("class_pairs", ()):
        names.setdefault(key, []).append(text)
    return [(key, texts) for key, texts in names.items() if len({ids.get(text, text) for text in texts}) > 1]


def _by_text(
    listing: Listing, texts: Mapping[int, str], label_map: LabelMap | None, imposed: ClassNames | None
) -> ClassMap:
    """For records that only spell their classes out. `texts` has each name under its `layouts.text_id`."""
    if label_map is None:
        found = classes.resolve(
            {text: text for text in sorted(texts.values())}, where=listing.name, class_names=imposed
        )
        if imposed is None:
            listing.note(
                "splits_disagree",
                "The records have class names but no label map, so the names that occur are numbered in order, and "
                "another split may get other ids. Pass the same class_names= or label_map= for every split.",
            )
    else:
        found = classes.resolve(label_map.names, where=label_map.path, class_names=imposed)
    keys = {name: key for key, name in label_map.spellings} if label_map else {text: text for text in texts.values()}
    ids = {number: found.pipeline_ids.get(keys.get(text, text)) for number, text in texts.items()}
    where = "the given class_names" if label_map is None or imposed is not None else label_map.path
    return ClassMap(
        names=found.names,
        pipeline_ids={number: ours for number, ours in ids.items() if ours is not None},
        problems={
            number: f"The class {text!r} is not in {where}. Add it there."
            for number, text in texts.items()
            if ids[number] is None
        },
        original_ids={number: found.category_ids.get(number, number) for number in found.names},
    )


def _resolve(
    declared: Mapping[int, str] | None,
    texts: Mapping[int, str],
    used: list[int],
    where: str,
    offset: int | None,
    class_names: ClassNames | None,
    first: int,
) -> ClassMap:
    # Records spell out only the classes that occur, so their texts may name ids but never decide them.
    listed = declared or (texts if class_names is not None else {})
    found = classes.resolve(listed, where=where, used=used, class_offset=offset, class_names=class_names, first=first)
    if listed or class_names is not None:
        return found
    names = {found.pipeline_ids[key]: text for key, text in texts.items() if key in found.pipeline_ids}
    return dataclasses.replace(found, names=_without_gaps(names, found) if first == 1 and names else names)


def _without_gaps(names: dict[int, str], found: ClassMap) -> dict[int, str]:
    """Lists the classes that do not occur too, by number, so that a recipe that closes gaps moves no id.

    COCO's gaps are real, and such a recipe numbers any part of COCO like the whole.
    """
    highest = max(found.pipeline_ids.values())
    if len(names) == highest or highest > _MOST_UNLISTED_CLASSES or are_coco(names):
        return names
    return {number: names.get(number, str(number)) for number in range(1, highest + 1)}


def _as_stored(listing: Listing, label_map: LabelMap, texts: Mapping[int, str], offset: int | None) -> dict[int, str]:
    """The label map's names under the ids that the records use, which some tools count from 0."""
    direct = label_map.agreement(texts)
    if offset is None and label_map.agreement(texts, 1) == len(texts) > direct:
        key, text = min(texts.items())
        raise DataError(
            f"The records count classes from 0, but {label_map.path} counts from 1: {text!r} is {key} in the "
            f"records and {key + 1} in the map. Pass class_offset=1.",
            listing.name,
        )
    if isinstance(offset, int) and min(label_map.names) > 0 and label_map.agreement(texts, offset) >= direct:
        return {key - offset: name for key, name in label_map.names.items()}
    if direct < len(texts):
        key, text = next(pair for pair in texts.items() if pair not in label_map.spellings)
        listing.note(
            "class_names_differ",
            f"The records call class {key} {text!r}, but {label_map.path} calls it {label_map.names.get(key)!r}. The "
            "label map is followed; pass label_map= for another, or label_map=False for none.",
        )
    return label_map.names
