"""Which image files are pictures, which are their maps, and which go together. Words in their paths tell."""

import collections
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxinput.sources import paths
from jaxinput.sources.discovery import image_files, pairing, split_names
from jaxinput.sources.discovery.listing import ANY_DEPTH, Listing, spread
from jaxinput.sources.storage import Entry

PICTURE, LABEL_MAP, DEPTH, OTHER = "image", "label_map", "depth", "other"

# Longer spellings first, since a word may be the start of another.
_WORDS = {
    OTHER: "segmentationobject|instanceids?|instancetrainids?|visualization|panoptic",
    DEPTH: "depth_?maps?|depths?",
    LABEL_MAP: "labeltrainids?|labelids?|segmentationclass(?:aug|npy)?|segmentations?|ground_?truths?|annotations?|"
    "annots?|ann_dir|gtfine|gtcoarse|label_?maps?|masks?|labels?|targets?|segs?|gts?",
    PICTURE: "leftimg8bit|imgsfine|jpegimages|img_dir|images?|imgs?|rgbs?|colou?r|photos?|inputs?|sat",
}
_ANY_WORD = "|".join(f"(?P<{role}>{words})" for role, words in _WORDS.items())
_IN_FOLDER = re.compile(rf"(?:(?<![a-z])|(?<=train)|(?<=val)|(?<=test))(?:{_ANY_WORD})(?![a-z])")
_AT_END = re.compile(rf"[-_. ](?:{_ANY_WORD})$")
_AT_START = re.compile(rf"(?:{_ANY_WORD})[-_. ]?(?=\d)")
_SEPARATORS = re.compile(r"[-_. ]+")
_SAMPLED_NAMES = 512


class Pairs(NamedTuple):
    pictures: list[Entry]
    #: For `LABEL_MAP` and `DEPTH`, where the dataset has any: each picture's file or None.
    maps: dict[str, list[Entry | None]]
    #: How many files look like maps, and the other renderings of the labels.
    candidates: int
    others: list[Entry]


class _Named(NamedTuple):
    file: Entry
    role: str
    #: The path without the words that tell the role.
    folder: str
    stem: str
    #: Of two maps for one picture, the higher is read.
    rank: int


def may_be_present(listing: Listing) -> bool:
    """A quick look at a sample of the names."""
    if any(
        _folder(listing.relative(folder))[0] in (LABEL_MAP, DEPTH)
        for folder in list(listing.listed)
        if folder != listing.root and paths.is_inside(folder, listing.root)
    ):
        return True
    groups = listing.by_suffix(ANY_DEPTH)
    sample = [file for suffix in image_files.SUFFIXES for file in spread(groups.get(suffix, ()), _SAMPLED_NAMES)]
    if any(_stem(paths.stem(file.name))[0] in (LABEL_MAP, DEPTH) for file in sample):
        return True
    pngs = spread(groups.get(".png", ()), 16)
    return any(listing.find(paths.stem(file.path) + suffix) for file in pngs for suffix in (".jpg", ".jpeg", ".JPG"))


def pair(listing: Listing, files: Sequence[Entry], root: str) -> Pairs:
    """The pairs among the image `files` under `root`."""
    named = [_named(file, root) for file in files]
    photos = {(each.folder, each.stem) for each in named if each.role == PICTURE and _is_jpeg(each.file)}
    if not any(each.role == LABEL_MAP for each in named):  # "a.png" beside "a.jpg".
        twins = (each.role == PICTURE and (each.folder, each.stem) in photos for each in named)
        named = [
            each._replace(role=LABEL_MAP) if is_twin and paths.suffix(each.file.path) == ".png" else each
            for each, is_twin in zip(named, twins, strict=True)
        ]
    return _paired([each for each in named if each.role == PICTURE], [each for each in named if each.role != PICTURE])


def pair_with(pictures: Sequence[Entry], root: str, maps: Sequence[Entry], folder: str) -> Pairs:
    """The pairs where the user has said which files are which."""
    roles = [_named(file, paths.parent(folder)).role for file in maps]
    named = [_named(file, folder) for file in maps]
    named = [
        each._replace(role=role if role in (DEPTH, OTHER) else LABEL_MAP)
        for each, role in zip(named, roles, strict=True)
    ]
    return _paired([_named(file, root) for file in pictures], named)


def _paired(pictures: list[_Named], rest: list[_Named]) -> Pairs:
    counts = collections.Counter(each.stem for each in pictures)
    maps, others = {}, [each.file for each in rest if each.role == OTHER]
    for role in (LABEL_MAP, DEPTH):
        best: dict[tuple[str, str], _Named] = {}
        for each in (each for each in rest if each.role == role):
            earlier = best.setdefault((each.folder, each.stem), each)
            if each.rank != earlier.rank:
                worse, best[each.folder, each.stem] = sorted((each, earlier), key=lambda one: one.rank)
                others.append(worse.file)
        by_stem: dict[str, list[_Named]] = {}
        for each in best.values():
            by_stem.setdefault(each.stem, []).append(each)
        found = [best.get((each.folder, each.stem)) or _only(each, by_stem, counts) for each in pictures]
        if any(found):
            maps[role] = [each and each.file for each in found]
    return Pairs([each.file for each in pictures], maps, len(rest) - len(others), others)


def _only(picture: _Named, by_stem: dict[str, list[_Named]], counts: dict[str, int]) -> _Named | None:
    """The map of the same name in other folders, if no other picture or map has that name."""
    if len(alike := by_stem.get(picture.stem, [])) != 1 or counts[picture.stem] != 1:
        return None
    spoken = {split_names.mentioned(each.folder) for each in (picture, alike[0])} - {""}
    return alike[0] if len(spoken) < 2 else None


def _named(file: Entry, root: str) -> _Named:
    folder, _, name = paths.relative(file.path, root).rpartition("/")
    (outer, folder), (own, stem, words) = _folder(folder), _stem(paths.stem(name))
    # Cityscapes also has a drawing of each map.
    is_drawing = "color" in words and not {"gtfine", "gtcoarse"}.isdisjoint(words)
    role = OTHER if is_drawing else own if own not in ("", PICTURE) and outer != OTHER else outer or PICTURE
    rank = 2 * any("trainid" in word for word in words) + ("Aug/" in file.path) - ("gtcoarse" in words) * 4
    return _Named(file, role, folder, stem, rank - _is_jpeg(file))


@functools.lru_cache(4096)
def _folder(path: str) -> tuple[str, str]:
    """The role that the innermost telling folder gives, and the path without such words."""
    path = pairing.folded(path)
    role = ""
    for name in path.split("/"):
        roles = {str(match.lastgroup) for match in _IN_FOLDER.finditer(name)}
        found = next((each for each in _WORDS if each in roles), "")
        role = role if not found or (found == PICTURE and role == OTHER) else found
    names = (_SEPARATORS.sub("_", _IN_FOLDER.sub("", name)).strip("_") for name in path.split("/"))
    return role, "/".join(filter(None, names))


def _stem(stem: str) -> tuple[str, str, tuple[str, ...]]:
    """The role that a name's ends give, the rest of it, and the words that were taken off."""
    stem, matches = pairing.folded(stem), []
    while (match := _AT_END.search(stem, max(len(stem) - 24, 1))) is not None:
        matches.append(match)
        stem = stem[: match.start()]
    if not matches and (match := _AT_START.match(stem)):
        matches, stem = [match], stem[match.end() :]
    roles = {match.lastgroup for match in matches}
    words = tuple(match[str(match.lastgroup)] for match in matches)
    return next((each for each in _WORDS if each in roles), ""), stem, words


def _is_jpeg(file: Entry) -> bool:
    return paths.suffix(file.path) in (".jpg", ".jpeg")
