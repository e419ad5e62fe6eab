"""What a file looks like: enough to recognise a format, and to say what is in a file that no reader claims."""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

from jaxinput.ops import codecs
from jaxinput.sources import paths
from jaxinput.sources.discovery import image_files, split_names, text
from jaxinput.sources.discovery.listing import Listing, Reason
from jaxinput.sources.storage import Entry

YOLO_LINE = re.compile(
    r"(^|\r)[^\S\r\n]*\d++([.,]0*+(?=\s)|\.0*+)?((?:[^\S\r\n]|[,;])++[-+]?[\d.]++(,\d++(?![.\d]))?([eE][-+]?\d++)?){4}",
    re.MULTILINE,
)
DOTA_LINE = re.compile(r"^([-+]?\d++(\.\d*+)?+ ){8}[A-Za-z]", re.MULTILINE)
VOC_ROOT = re.compile(r"<(\w+:)?annotation[\s>]", re.IGNORECASE)
COCO_KEY = re.compile(r'"(images|annotations|categories|licenses|info)"\s*:')
RECORD_NAME = re.compile(r"(\.(tf_?rec(ord)?s?|records?|array_?record)|-[0-9]+-of-[0-9]+)(\.(gz|zlib|z))?$", re.I)
IMAGE_NAME = re.compile(rf"\w({'|'.join(map(re.escape, sorted(image_files.SUFFIXES)))})\b", re.IGNORECASE)
BOX_COLUMN = re.compile(r"(x_?min|x1|bbox.*|box(es)?|objects|roi\.x1|x_?center|region_shape.*)", re.IGNORECASE)
LABEL_COLUMN = re.compile(r"(labels?|class(es)?|category|categories|species|breed)[ _]?(id|name)?", re.IGNORECASE)

_PIXELS = re.compile(r"[\s;]([2-9]|[1-9]\d)[\d.]*+(?![eE]-)")
_NUMBER = r"[-+]?\d++(?:\.\d*+)?+"
OWN_LABELS = "To use them, read them yourself and call jaxinput.as_source."
EXPORT = "Export them as COCO JSON, Pascal VOC or YOLO, or read them yourself and call jaxinput.as_source."
_OPEN = "If they belong to this dataset, restore their images or open them by their own path."


class Signature(NamedTuple):
    """Files of one of `suffixes` whose first 4,096 bytes pass `test` hold what `reason` says."""

    reason: Reason
    suffixes: tuple[str, ...]
    test: Callable[[str], object] | None = None
    #: Whether the format has one file for each image, and whether such a file rules out class folders.
    per_image: bool = False
    is_format: bool = False


def _has(pattern: str) -> Callable[[str], object]:
    return re.compile(pattern, re.MULTILINE).search


def _has_column(column: re.Pattern[str]) -> Callable[[str], object]:
    return lambda head: any(
        column.fullmatch(name.strip("\"' ")) for line in head.splitlines()[:4] for name in re.split("[,;\t]", line)
    )


def _has_fractions(head: str) -> bool:
    """Whether there are lines like YOLO's, and the first of them have no coordinate in pixels."""
    lines = [match[0].strip() for match in itertools.islice(YOLO_LINE.finditer(head), 8)]
    return bool(lines) and not any(_PIXELS.search(line.replace(",", "." if " " in line else " ")) for line in lines)


def _unread(what: str, advice: str = EXPORT) -> Reason:
    return Reason("unread_annotations", what, advice)


def _other(what: str, advice: str) -> Reason:
    return Reason("unread_data", what, advice)


_ARCHIVES = _other("Archives", "Open a zip file or WebDataset's tars by their own path, or unpack it.")
_TABLES = (".csv", ".tsv")
#: The first that fits a file describes it. A reader for one of these claims its files, and needs no change here.
SIGNATURES = (
    Signature(_unread("CVAT XML annotations", _OPEN), (".xml",), _has(r"<annotations[\s>]"), is_format=True),
    Signature(_unread("Pascal VOC annotations", _OPEN), (".xml",), VOC_ROOT.search, per_image=True),
    Signature(_unread("labelme annotations", _OPEN), (".json",), _has(r'"(shapes|imagePath)"\s*:'), True, True),
    Signature(
        _unread("COCO annotations", _OPEN),
        (".json",),
        _has(r'\A\s*\{(?s:.*)"(images|annotations|licenses|info)"\s*:\s*(\[|\{\s*"(desc|year|contrib))'),
    ),
    Signature(_unread("Hugging Face metadata", _OPEN), (".jsonl",), _has(r'"\w*file_name"\s*:'), is_format=True),
    Signature(
        _unread("Annotations in JSON"),
        (".json",),
        _has(r'"(bbox|box2d|regions|coordinates|rectanglelabels|exterior)"\s*:'),
        is_format=True,
    ),
    Signature(_unread("Boxes in CSV"), _TABLES, _has_column(BOX_COLUMN), is_format=True),
    Signature(_unread("Boxes in CSV"), _TABLES, _has(rf"\.[a-zA-Z]{{3,4}}([,;]{_NUMBER}){{4}}"), is_format=True),
    Signature(_unread("Labels in CSV", OWN_LABELS), _TABLES, _has_column(LABEL_COLUMN), is_format=True),
    Signature(_unread("DOTA annotations", _OPEN), (".txt",), DOTA_LINE.search, True, True),
    Signature(_unread("YOLO labels", _OPEN), (".txt",), _has_fractions, per_image=True),
    Signature(_unread("Boxes or other numbers in text files"), (".txt",), YOLO_LINE.search, per_image=True),
    Signature(
        _unread("Boxes with class names in text files"),
        (".txt",),
        _has(rf"^[^\W\d][\w -]{{0,60}}?( {_NUMBER}){{4}}"),
        True,
    ),
    Signature(
        _unread("Lists or tables of images", f"Any labels or splits in them are not applied. {OWN_LABELS}"),
        (".txt", ".lst", ".json", ".jsonl", ".xml", *_TABLES),
        IMAGE_NAME.search,
    ),
    Signature(
        _other("Parquet or Arrow tables", "Open Parquet by its own path, and Arrow through `datasets`."),
        (".parquet", ".arrow"),
    ),
    Signature(_ARCHIVES, (".tar", ".tgz", ".zip", ".7z", ".rar")),
    Signature(_other("Record files", "Open them by their own path."), (".tfrecord", ".tfrecords", ".tfrec", ".record")),
    Signature(_other("Videos", "To read them, pass format='video'."), (".mp4", ".mov", ".avi", ".webm", ".mkv")),
    Signature(
        _other("Sounds that are not WAV", "Convert them to WAV."),
        (".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff"),
    ),
)

UNREADABLE_IMAGES = Reason("unreadable_images", "Images in other formats", f"Convert them to {codecs.FORMAT_NAMES}.")
UNREADABLE_IMAGE_SUFFIXES = frozenset(
    [".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".arw", ".exr", ".hdr", ".psd", ".dcm", ".tga"]
)
OTHER_FILES = Reason("other_files", "Other files")
_LABEL_MAPS = Reason(
    "unread_label_maps", "Label maps", "If they are named like their images, format='label_maps' reads them."
)
_MASK_FOLDERS = re.compile("(mask|label|annotation|gt|gtfine|seg|groundtruth|segmentation(class|object)?)s?")
_NO_DATA = re.compile(
    r"^_?(readme|licen[cs]e)|(submission|prediction|result).*\.(csv|json)$|\.(md|pdf|py|ipynb|sh)$", re.IGNORECASE
)
_SPLIT_LIST = _unread("Lists of splits", "Here none applies by itself: choose its records with source.select.")
_EMPTY = Reason("empty_annotations", "Empty annotation files", "Check that writing or copying finished.")
_RENAMED = _unread("Annotation files under another suffix", "Rename them to have them read.")


def is_for_masks(folder_name: str) -> bool:
    return _MASK_FOLDERS.fullmatch("".join(split_names.rest(folder_name))) is not None


def is_no_data(name: str) -> bool:
    """Whether a file is named as a document, or as a model's output."""
    return _NO_DATA.search(name) is not None


def signature_of(listing: Listing, file: Entry) -> Signature | None:
    suffix = paths.suffix(file.path)
    for signature in SIGNATURES:
        if suffix in signature.suffixes and (not signature.test or signature.test(text.decode(listing.head(file)))):
            return signature
    return None


def reason_for(listing: Listing, file: Entry) -> Reason:
    """What to say of a file that no reader has claimed or set aside."""
    suffix = paths.suffix(file.path)
    if suffix in UNREADABLE_IMAGE_SUFFIXES:
        return UNREADABLE_IMAGES
    if image_files.images(listing, [file]):
        return (
            _LABEL_MAPS
            if any(map(is_for_masks, listing.relative(file.path).split("/")[:-1]))
            else listing.unused_images
        )
    if is_no_data(file.name):
        return OTHER_FILES
    if suffix in (".txt", ".lst") and split_names.is_split(paths.stem(file.name)):
        return _SPLIT_LIST if file.size else _EMPTY
    if signature := signature_of(listing, file):
        return signature.reason
    if suffix in (".xml", ".json", ".jsonl", ".csv") and not file.size:
        return _EMPTY
    if file.name.lower().endswith((".tar.gz", ".tar.bz2", ".tar.xz")):
        return _ARCHIVES
    if paths.suffix(paths.stem(file.path)) in (".wav", ".mp4", ".tar", ".parquet", ".h5"):
        return _other("Data files under another suffix", _RENAMED.advice)
    if paths.suffix(paths.stem(file.path)) in (".txt", ".xml", ".json") or not suffix:
        head = text.decode(listing.head(file))
        if YOLO_LINE.match(head) or VOC_ROOT.search(head) or COCO_KEY.search(head):
            return _RENAMED
    return OTHER_FILES
