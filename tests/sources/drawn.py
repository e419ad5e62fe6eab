"""One small dataset, and its files in every format and usual layout."""

import json
from typing import NamedTuple

from jaxinput.sources.formats.records.tf_example import serialise_example
from jaxinput.sources.formats.records.tfrecord import framed
from tests.sources.loose_files import annotation, coco, image, picture, voc
from tests.sources.records import detection

CLASSES = ["café", "cup", "pen"]


class Item(NamedTuple):
    split: str
    name: str
    data: bytes
    #: Each object's place in `CLASSES`, and its xmin, ymin, xmax and ymax in an image of 40 by 20.
    objects: list[tuple[int, tuple[int, int, int, int]]]


def _item(number, split, name):
    boxes = [(5 * (number % 4), 5, 30, 15), (0, 0, 10, 10)][: 1 + number % 2]
    return Item(split, name, picture(seed=number), [((number + n) % 3, box) for n, box in enumerate(boxes)])


_NAMES = {"train": ["oak", "São Paulo", "fir.v2", "elm", "ash"], "val": ["yew", "Zoë"]}
ITEMS = [_item(n, *pair) for n, pair in enumerate((split, name) for split in _NAMES for name in _NAMES[split])]
SPLITS = {split: [item for item in ITEMS if item.split == split] for split in _NAMES}
LISTED = "\n".join(CLASSES) + "\n"


def _each(form, content):
    return {
        form.format(split=item.split, name=item.name, label=CLASSES[item.objects[0][0]]): content(item)
        for item in ITEMS
    }


def _pictures(form):
    return _each(form + ".jpg", lambda item: item.data)


def _lists(form, line):
    return {
        form.format(split=split): "".join(
            line.format(name=item.name, split=split, label=CLASSES[item.objects[0][0]]) + "\n" for item in items
        )
        for split, items in SPLITS.items()
    }


def _coco(form, prefix=""):
    def content(items):
        boxes = [(n, label, box) for n, item in enumerate(items) for label, box in item.objects]
        objects = [annotation(n, (x0, y0, x1 - x0, y1 - y0), label + 1) for n, label, (x0, y0, x1, y1) in boxes]
        images = [image(n, f"{prefix}{item.name}.jpg") for n, item in enumerate(items)]
        return json.dumps(coco(images, objects, dict(enumerate(CLASSES, 1))), ensure_ascii=False)

    return {form.format(split=split): content(items) for split, items in SPLITS.items()}


def _voc(form):
    def content(item):
        return voc(*((CLASSES[label], *box) for label, box in item.objects), filename=f"{item.name}.jpg")

    return _each(form + ".xml", content)


def _yolo(form):
    def line(label, x0, y0, x1, y1):
        return f"{label} {(x0 + x1) / 80} {(y0 + y1) / 40} {(x1 - x0) / 40} {(y1 - y0) / 20}\n"

    return _each(form + ".txt", lambda item: "".join(line(label, *box) for label, box in item.objects))


def _yaml(form):
    return {
        "data.yaml": "".join(f"{split}: {form.format(split)}\n" for split in SPLITS)
        + f"names: [{', '.join(CLASSES)}]\n"
    }


def _records(form):
    def record(item):
        boxes = [(y0 / 20, x0 / 40, y1 / 20, x1 / 40) for _, (x0, y0, x1, y1) in item.objects]
        labels = [label for label, _ in item.objects]
        texts = [CLASSES[label] for label in labels]
        return framed(serialise_example(detection(item.data, boxes, [label + 1 for label in labels], text=texts)))

    shards = {
        form.format(split=split, shard=f"0000{n}-of-00002"): b"".join(map(record, items[n::2]))
        for split, items in SPLITS.items()
        for n in range(2)
    }
    items = (f"item {{ id: {key} name: '{name}' }}\n" for key, name in enumerate(CLASSES, 1))
    return shards | {"label_map.pbtxt": "".join(items)}


_DARKNET = "classes = 3\ntrain = data/train.txt\nvalid = data/val.txt\nnames = data/obj.names\n"

LAYOUTS = {
    "coco": _coco("annotations/instances_{split}2017.json") | _pictures("{split}2017/{name}"),
    "coco by roboflow": _coco("{split}/_annotations.coco.json") | _pictures("{split}/{name}"),
    "coco in one folder": _coco("{split}.json", "images/") | _pictures("images/{name}"),
    "voc": _voc("Annotations/{name}") | _pictures("JPEGImages/{name}") | _lists("ImageSets/Main/{split}.txt", "{name}"),
    "voc by labelimg": _voc("{split}/{name}") | _pictures("{split}/{name}") | {"classes.txt": LISTED},
    "voc apart": _voc("annotations/{split}/{name}") | _pictures("images/{split}/{name}"),
    "voc with lists": _voc("annotations/{name}") | _pictures("images/{name}")
    | _lists("{split}.txt", "./images/{name}.jpg\t./annotations/{name}.xml"),
    "yolo": _yolo("labels/{split}/{name}") | _pictures("images/{split}/{name}") | _yaml("images/{}"),
    "yolo by roboflow": _yolo("{split}/labels/{name}") | _pictures("{split}/images/{name}") | _yaml("../{}/images"),
    "yolo with lists": _yolo("labels/{name}") | _pictures("images/{name}") | _yaml("{}.txt")
    | _lists("{split}.txt", "./images/{name}.jpg"),
    "yolo by labelimg": _yolo("{split}/{name}") | _pictures("{split}/{name}")
    | {f"{split}/classes.txt": LISTED for split in SPLITS},
    "darknet": _yolo("obj/{name}") | _pictures("obj/{name}") | _lists("{split}.txt", "data/obj/{name}.jpg")
    | {"obj.data": _DARKNET, "obj.names": LISTED},
    "folders": _pictures("{split}/{label}/{name}"),
    "folders with lists": _pictures("images/{label}/{name}") | _lists("meta/{split}.txt", "{label}/{name}")
    | {"meta/classes.txt": LISTED},
    "records": _records("{split}-{shard}.tfrecord"),
    "records in folders": _records("{split}/part.record-{shard}"),
}  # fmt: skip


def expected(split, *, whole_image):
    """What `contents` gives for a split."""
    if whole_image:
        return sorted((item.data, [(item.objects[0][0], CLASSES[item.objects[0][0]])]) for item in SPLITS[split])
    return sorted(
        (item.data, [(label + 1, CLASSES[label], [y0, x0, y1, x1]) for label, (x0, y0, x1, y1) in item.objects])
        for item in SPLITS[split]
    )


def contents(source):
    """Each record's image, with the id, name and box of each object, whatever the order of the records."""

    def objects(example):
        if "boxes" not in example:
            return [(int(example["label"]), source.class_names.get(example["label"]))] if "label" in example else []
        pairs = zip(example["classes"].tolist(), example["boxes"].round(3).tolist(), strict=True)
        return [(key, source.class_names.get(key), box) for key, box in pairs]

    return sorted((example["image"], objects(example)) for example in source)
