"""One small dataset, and its files in every format and usual layout."""

import gzip
import io
import json
import tempfile
import wave
import zipfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import av
import h5py
import numpy as np
import pyarrow.parquet

import jaxinput
from jaxinput.sources.formats.records.tf_example import serialise_example
from jaxinput.sources.formats.records.tfrecord import framed
from tests.sources.loose_files import annotation, coco, encode, image, noise, picture, voc
from tests.sources.records import detection, write_array_record
from tests.sources.test_shards import packed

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


def _tfrecord(records):
    return b"".join(map(framed, records))


def _array_record(records, group_size=1):
    with tempfile.TemporaryDirectory() as folder:
        return write_array_record(f"{folder}/a", records, f"group_size:{group_size}").read_bytes()


def _records(form, shard=_tfrecord):
    def record(item):
        boxes = [(y0 / 20, x0 / 40, y1 / 20, x1 / 40) for _, (x0, y0, x1, y1) in item.objects]
        labels = [label for label, _ in item.objects]
        texts = [CLASSES[label] for label in labels]
        return serialise_example(detection(item.data, boxes, [label + 1 for label in labels], text=texts))

    shards = {
        form.format(split=split, shard=f"0000{n}-of-00002"): shard(map(record, items[n::2]))
        for split, items in SPLITS.items()
        for n in range(2)
    }
    items = (f"item {{ id: {key} name: '{name}' }}\n" for key, name in enumerate(CLASSES, 1))
    return shards | {"label_map.pbtxt": "".join(items)}


def _by_split(form, content):
    return {form.format(split=split): content(items) for split, items in SPLITS.items()}


def _label(item):
    return item.objects[0][0]


def _rows(items):
    return "".join(f"{it.name}.jpg,{','.join(map(str, box))},{CLASSES[n]}\n" for it in items for n, box in it.objects)


def _csv(items):
    return "filename,xmin,ymin,xmax,ymax,class\n" + _rows(items)


def _json_lines(items):
    def line(item):
        objects = [{"bbox": [a, b, c - a, d - b], "category": CLASSES[n]} for n, (a, b, c, d) in item.objects]
        return json.dumps({"file_name": f"{item.name}.jpg", "objects": objects}, ensure_ascii=False) + "\n"

    return "".join(map(line, items))


def _cvat(items):
    def image(item):
        boxes = (
            '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(CLASSES[n], *b) for n, b in item.objects
        )
        return f'<image name="{item.name}.jpg" width="40" height="20">{"".join(boxes)}</image>'

    labels = "".join(f"<label><name>{name}</name></label>" for name in CLASSES)
    return f"<annotations><meta><task><labels>{labels}</labels></task></meta>{''.join(map(image, items))}</annotations>"


def _labelme(item):
    shapes = [{"label": CLASSES[n], "points": [b[:2], b[2:]], "shape_type": "rectangle"} for n, b in item.objects]
    return json.dumps({"shapes": shapes, "imagePath": f"{item.name}.jpg"}, ensure_ascii=False)


def _dota(item):
    return "".join(f"{x0} {y0} {x1} {y0} {x1} {y1} {x0} {y1} {CLASSES[n]} 0\n" for n, (x0, y0, x1, y1) in item.objects)


def _metadata(items):
    return "file_name,label\n" + "".join(f"{item.name}.jpg,{CLASSES[_label(item)]}\n" for item in items)


def _tar(items):
    members = (((f"{n}.jpg", item.data), (f"{n}.cls", b"%d" % _label(item))) for n, item in enumerate(items))
    return packed(member for pair in members for member in pair)


def _parquet(items):
    columns = {"image": [{"bytes": item.data} for item in items], "label": [CLASSES[_label(item)] for item in items]}
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    return file.getvalue()


def _hdf5(items):
    with h5py.File(file := io.BytesIO(), "w") as content:
        content["images"] = np.array([_pixels(item) for item in items])
        content["labels"] = list(map(_label, items))
    return file.getvalue()


def _tfds(kind="tfrecord", pack=_tfrecord):
    def shard(items):
        return pack(serialise_example({"image": item.data, "label": _label(item)}) for item in items)

    listed = [{"name": split, "shardLengths": [str(len(items))]} for split, items in SPLITS.items()]
    return _by_split(f"pets-{{split}}.{kind}-00000-of-00001", shard) | {
        "dataset_info.json": json.dumps({"name": "pets", "fileFormat": kind, "splits": listed}),
        "label.labels.txt": LISTED,
    }


def _pixels(item):
    return noise(4, 4, ITEMS.index(item))


def _sound(item):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        sound.writeframes(_pixels(item).tobytes())
    return file.getvalue()


def _video(item):
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("png", rate=25, width=4, height=4)
        stream.pix_fmt = "rgb24"
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(_pixels(item), format="rgb24")), *stream.encode()])
    return file.getvalue()


def _converted():
    def example(item):
        boxes = np.float32([(y0, x0, y1, x1) for _, (x0, y0, x1, y1) in item.objects])
        return {"image": item.data, "boxes": boxes, "classes": np.int32([n + 1 for n, _ in item.objects])}

    with tempfile.TemporaryDirectory() as folder:
        for split, items in SPLITS.items():
            source = jaxinput.as_source(list(map(example, items)), class_names=CLASSES)
            jaxinput.convert(source, f"{folder}/{split}", num_shards=2)
        return {
            str(path.relative_to(folder)): path.read_text() if path.suffix == ".json" else path.read_bytes()
            for path in sorted(Path(folder).glob("*/[!.]*"))
        }


def _lvis():
    def content(text, split):
        found = json.loads(text)
        for each in found["images"]:
            each["coco_url"] = f"http://localhost/{split}2017/{each.pop('file_name')}"
            each |= {"neg_category_ids": [], "not_exhaustive_category_ids": []}
        return json.dumps(found, ensure_ascii=False)

    return {f"lvis_v1_{split}.json": content(text, split) for split, text in _coco("{split}").items()}


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def _map(item):
    return encode(np.full((20, 40), _label(item), np.uint8), "PNG")


_DARKNET = "classes = 3\ntrain = data/train.txt\nvalid = data/val.txt\nnames = data/obj.names\n"

LAYOUTS = {
    "coco": _coco("annotations/instances_{split}2017.json") | _pictures("{split}2017/{name}"),
    "coco by roboflow": _coco("{split}/_annotations.coco.json") | _pictures("{split}/{name}"),
    "coco in one folder": _coco("{split}.json", "images/") | _pictures("images/{name}"),
    "lvis": _lvis() | _pictures("{split}2017/{name}"),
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
    "records in gzip": _records("{split}-{shard}.tfrecord.gz", lambda records: gzip.compress(_tfrecord(records))),
    "array records": _records("{split}.array_record-{shard}", _array_record),
    "grouped array records": _records("{split}/{shard}.arrayrecord", partial(_array_record, group_size=8)),
    "converted": _converted(),
    "csv": _by_split("{split}/_annotations.csv", _csv) | _pictures("{split}/{name}"),
    "csv without a header": _by_split("{split}_labels.csv", _rows) | _pictures("images/{name}"),
    "json lines": _by_split("{split}/metadata.jsonl", _json_lines) | _pictures("{split}/{name}"),
    "cvat": _by_split("{split}/annotations.xml", _cvat) | _pictures("{split}/images/{name}"),
    "labelme": _each("{split}/{name}.json", _labelme) | _pictures("{split}/{name}"),
    "dota": _each("{split}/labelTxt/{name}.txt", _dota) | _pictures("{split}/images/{name}"),
    "metadata": _by_split("{split}/metadata.csv", _metadata) | _pictures("{split}/{name}"),
    "parquet": _by_split("data/{split}-00000-of-00001.parquet", _parquet),
    "webdataset": _by_split("{split}-000000.tar", _tar) | {"classes.txt": LISTED},
    "webdataset in gzip": _by_split("{split}/0000.tar.gz", lambda items: gzip.compress(_tar(items)))
    | {"classes.txt": LISTED},
    "tfds": _tfds(),
    "tfds in array records": _tfds("array_record", _array_record),
    "hdf5": _by_split("{split}.h5", _hdf5),
    "wav": _each("{split}/{label}/{name}.wav", _sound),
    "video": _each("{split}/{label}/{name}.mp4", _video),
    "video with lists of splits": _each("videos/{label}/{name}.mp4", _video)
    | _lists("splits/{split}list01.txt", "{label}/{name}.mp4"),
    "video in lists": _each("videos/{name}.mp4", _video) | _lists("{split}.txt", "videos/{name}.mp4 {label}"),
    "video in lists apart": _each("{split}/{name}.mp4", _video) | _lists("meta/{split}.txt", "{name}.mp4 {label}"),
    "video in tables": _each("{split}/{name}.mp4", _video)
    | {name: "video_name,tag\n" + rows for name, rows in _lists("{split}.csv", "{name}.mp4,{label}").items()},
    "label maps": _pictures("images/{split}/{name}") | _each("masks/{split}/{name}.png", _map),
}  # fmt: skip
#: These are packed, after any disturbance, and opened as one zip file.
ZIPPED = {f"{layout} in a zip": LAYOUTS[layout] for layout in ("folders", "coco", "yolo by roboflow")}
LAYOUTS |= ZIPPED


def expected(layout, split):
    """What `contents` gives for a split."""

    def record(item):
        if layout == "hdf5":
            return _pixels(item).tobytes(), [(_label(item), None)]
        if layout == "label maps":
            return item.data, [_label(item)]
        if layout.startswith(("folders", "metadata", "parquet", "webdataset", "tfds", "wav", "video")):
            data = _pixels(item).tobytes() if layout.startswith(("wav", "video")) else item.data
            return data, [(_label(item), CLASSES[_label(item)])]
        return item.data, [(n + 1, CLASSES[n], [y0, x0, y1, x1]) for n, (x0, y0, x1, y1) in item.objects]

    return sorted(map(record, SPLITS[split]))


def contents(source):
    """Each record's data, with the id, name and box of each object, whatever the order of the records."""

    def data(example):
        if "video" in example:
            return np.asarray(example["video"]).tobytes()
        return bytes(np.uint8(example["audio"] * 128 + 128) if "audio" in example else example.get("image", b""))

    def objects(example):
        if "label_map" in example:
            return np.unique(example["label_map"]).tolist()
        if "boxes" not in example:
            return [(int(example["label"]), source.class_names.get(example["label"]))] if "label" in example else []
        pairs = zip(example["classes"].tolist(), example["boxes"].round(3).tolist(), strict=True)
        return [(key, source.class_names.get(key), box) for key, box in pairs]

    return sorted(((data(example), objects(example)) for example in source), key=lambda record: record[0])
