"""CVAT for images: one XML file with boxes, polygons, ellipses, masks and skeletons."""

import collections
import re
from xml.etree import ElementTree

import numpy as np

from jaxinput.errors import MAX_PIXELS, DataError
from jaxinput.source import Source
from jaxinput.sources import orientation, paths
from jaxinput.sources.annotated_images import AnnotatedImages
from jaxinput.sources.discovery import class_lists, classes, delimited, image_files, named_images, pairing, splits, text
from jaxinput.sources.discovery.listing import Listing, PathLike, spread
from jaxinput.sources.formats import shapes_table
from jaxinput.sources.formats.shapes_table import Shape, joined, points
from jaxinput.sources.indexing import index_store, table
from jaxinput.sources.storage import Entry

_ROOT = re.compile(r"<annotations[\s>]")
_DECLARATION = re.compile(r"\A\s*<\?xml[^>]*>")
_MAX_BYTES = 1 << 30


def recognises(listing: Listing) -> bool:
    return bool(_files(listing))


def open(
    listing: Listing,
    *,
    images: PathLike | None = None,
    split: str | None = None,
    class_names: classes.ClassNames | None = None,
    exif: str = "auto",
    check_sizes: bool = True,
) -> Source:
    orientation.check_setting(exif)
    if not (every := _files(listing)):
        raise DataError("This holds no CVAT file: XML whose root is <annotations>.", listing.name)
    # A project's export has all splits in one file.
    has_subsets = len(every) == 1 and b"<project>" in listing.head(every[0])
    file, subset = splits.one_file(listing, every, None if has_subsets else split), split if has_subsets else None
    root = paths.parent(file.path)

    def indexed(own: Entry) -> index_store.Index:
        def build() -> shapes_table.Built:
            try:
                return parse(delimited.text_of(listing, own, _MAX_BYTES), subset, own.path)
            except DataError as error:
                raise error.at(own.path) from None

        folder, settings = paths.parent(own.path), [subset, listing.encoding]
        return index_store.load("cvat-2", build, storage=listing.storage, root=folder, files=[own], settings=settings)

    def classes_of(own: Entry) -> classes.ClassMap:
        facts = indexed(own).metadata
        declared = {name: name for name in facts["labels"] or sorted(facts["used"])}
        return classes.resolve(declared, where=own.path, used=facts["used"], class_names=class_names)

    index = indexed(file)
    listing.describe([file.path])
    facts, names = index.metadata, index.texts("files")
    spellings = [names]
    if paths.suffix(names[0]) not in image_files.SUFFIXES:  # Frames of a video.
        spellings += [[name + suffix for name in names] for suffix in (".jpg", ".PNG", ".png")]
    if facts["subset"]:
        listing.split = facts["subset"].lower()
        spellings = [[f"{facts['subset']}/{name}" for name in each] for each in spellings] + spellings
    class_map, training = classes_of(file), splits.counterparts(listing, file.path).get("train")
    if class_names is None and training and (other := listing.find(training)):
        with class_lists.comparing(listing, training):
            class_map = class_lists.follow_training(listing, class_map, classes_of(other), training)
    pictures = named_images.find(listing, spellings, file.path, images)
    source = AnnotatedImages.of(
        listing, index, pictures, name=file.path, root=root, classes=class_map, exif=exif, check_sizes=check_sizes
    )
    source.keypoint_names = tuple(facts["keypoint_names"]) or None
    return source


def parse(content: str, subset: str | None, where: str) -> shapes_table.Built:
    if "<!ENTITY" in content:
        raise DataError("The XML declares entities, which are not expanded here. Write their text out.")
    try:
        root = ElementTree.fromstring(_DECLARATION.sub("", content).rstrip("\x1a"))
    except (ElementTree.ParseError, ValueError) as error:
        raise DataError(f"The XML is not well formed ({error}). Fix it, or export it again.") from None
    if root.find("track") is not None:
        raise DataError("This is CVAT for video, whose tracks are not read. Export it as CVAT for images.")
    labels, skeletons = list[str](), collections.defaultdict[str, list[str]](list)
    for label in root.iterfind("meta/*/labels/label"):
        (skeletons[parent] if (parent := label.findtext("parent")) else labels).append(label.findtext("name") or "")
    parts: dict[str, list[ElementTree.Element]] = {}
    for image in root.iterfind("image"):
        parts.setdefault(image.get("subset", ""), []).append(image)
    chosen = splits.choose({name: name for name in parts}, subset, where) if parts else ""
    records, unread = table.Table(), collections.Counter[str]()
    for image in parts.get(chosen, ()):
        name, size = pairing.portable(image.get("name", "")), (image.get("height"), image.get("width"))
        record = records.add_image(name, name, height=size[0], width=size[1])
        try:
            shapes = [(each, _shape(each, size, skeletons)) for each in image]
            shapes_table.add(records, record, joined((_group(each), shape) for each, shape in shapes if shape))
            unread.update(f"<{each.tag}>" for each, shape in shapes if not shape)
        except DataError as error:
            records.problems[record] = error.cause
    if unread:
        listed = ", ".join(f"{count:,} {tag:.40}" for tag, count in unread.most_common(10))
        records.notes["unread_fields"] = f"Elements that have no label or are no object are not read: {listed}."
    columns, metadata = records.finish()
    names = next(iter(skeletons.values())) if len(set(map(tuple, skeletons.values()))) == 1 else []
    return columns, {**metadata, "labels": labels, "keypoint_names": names, "subset": chosen}


def _group(element: ElementTree.Element) -> str | None:
    """Grouped polygons are the parts of one object, as in CVAT's own export to COCO."""
    return group if element.tag == "polygon" and (group := element.get("group_id")) != "0" else None


def _shape(element: ElementTree.Element, size: tuple[str | None, ...], skeletons: dict[str, list[str]]) -> Shape | None:
    def numbers(*names: str) -> list[float]:
        return [text.number(element.get(name, "0" if name == "rotation" else "")) for name in names]

    if not (name := element.get("label", "")):
        return None
    if element.tag == "box":
        corners, (degrees,) = points(numbers("xtl", "ytl", "xbr", "ybr")), numbers("rotation")
        quad = points(table.quads_of(corners[:, ::-1].reshape(1, 4), degrees)[0, :, ::-1])
        return Shape(name, quad, is_quad=bool(degrees))
    if element.tag == "polygon":
        return Shape(name, outline := _points(element, 3), [outline])
    if element.tag == "ellipse":
        (centre, radii), (angle, _) = (
            points(numbers("cx", "cy", "rx", "ry")),
            np.radians(points(numbers("rotation") * 2)[0]),
        )
        steps = np.linspace(0, 2 * np.pi, 64, endpoint=False)
        turned = (radii[0] * np.cos(steps) + 1j * radii[1] * np.sin(steps)) * np.exp(1j * angle)
        return Shape(name, outline := centre + np.stack([turned.real, turned.imag], axis=1), [outline])
    if element.tag == "mask":
        return _mask(element, name, points(numbers("left", "top", "width", "height")).astype(int), size)
    if element.tag != "skeleton":
        return None
    own = {each.get("label", ""): each for each in element.iterfind("points")}
    order = (skeletons.get(name) or list(own))[: table.MAX_KEYPOINTS]
    keypoints = np.zeros((len(order), 3))
    for row, label in zip(keypoints, order, strict=True):
        if label in own and own[label].get("outside") != "1":
            row[:] = *_points(own[label], 1)[0], 1 if own[label].get("occluded") == "1" else 2
    return Shape(name, keypoints[keypoints[:, 2] > 0, :2], keypoints=keypoints) if keypoints.any() else None


def _points(element: ElementTree.Element, least: int) -> np.ndarray:
    return points(re.split("[,;]", element.get("points", "")), least)


def _mask(element: ElementTree.Element, name: str, window: np.ndarray, size: tuple[str | None, ...]) -> Shape:
    """CVAT's runs go by rows inside a window, and COCO's by columns of the whole image."""
    (left, top), (width, height) = window.tolist()
    try:
        shape, runs = [int(side or 0) for side in size], np.array(element.get("rle", "").split(","), np.int64)
        fits = min(left, top, runs.min()) >= 0 and top + height <= shape[0] and left + width <= shape[1]
        if not fits or shape[0] * shape[1] > MAX_PIXELS or sum(runs.tolist()) != width * height:
            raise ValueError
        mask = np.zeros(shape, bool)
        mask[top : top + height, left : left + width] = np.repeat(np.arange(len(runs)) % 2, runs).reshape(height, width)
    except (ValueError, OverflowError):
        raise DataError(
            f"The runs of a mask of {name!r} do not fit its window or the image. Export it again."
        ) from None
    changes = np.flatnonzero(np.diff(mask.ravel("F"), prepend=False))
    counts = np.diff([0, *changes, mask.size]).tolist()
    return Shape(name, np.cumsum(window, axis=0).astype(np.float64), rle={"size": shape, "counts": counts})


def _files(listing: Listing) -> list[Entry]:
    return [file for file in spread(listing.with_suffix(".xml"), 64) if _ROOT.search(text.decode(listing.head(file)))]
