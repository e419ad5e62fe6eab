"""Writes tiny datasets of image files and annotation files."""

import io
import json

import numpy as np
from PIL import Image


def encode(pixels, format="JPEG", *, orientation=None, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def picture(height=20, width=40, *, seed=0, **options):
    return encode(noise(height, width, seed), **options)


def write(folder, files):
    """Each value is bytes, text, or something to write as JSON. Returns the folder."""
    for name, content in files.items():
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def image(id=1, file_name="a.jpg", **fields):
    return {"id": id, "file_name": file_name, "height": 20, "width": 40, **fields}


def annotation(image_id=1, bbox=(10, 5, 20, 10), category_id=1, **fields):
    return {"image_id": image_id, "bbox": bbox, "category_id": category_id, **fields}


def coco(images=None, annotations=None, categories=None):
    names = {1: "cat", 2: "dog"} if categories is None else categories
    return {
        "images": [image()] if images is None else images,
        "annotations": [annotation()] if annotations is None else annotations,
        "categories": [{"id": key, "name": name} for key, name in names.items()],
    }


def write_coco(folder, content, **pictures):
    """Beside a.jpg and b.jpg, which are 40 wide and 20 high unless given."""
    pictures = {"a": picture(), "b": picture(seed=1), **pictures}
    return write(folder, {"labels.json": content, **{f"{name}.jpg": data for name, data in pictures.items()}})


def voc(*objects, filename="", size=(40, 20)):
    """Each object is a name, xmin, ymin, xmax and ymax, and perhaps further XML."""
    template = (
        "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
        "</bndbox>{}</object>"
    )
    return (
        f"<annotation><filename>{filename}</filename><size><width>{size[0]}</width><height>{size[1]}</height>"
        f"</size>{''.join(template.format(*item, '') for item in objects)}</annotation>"
    )
