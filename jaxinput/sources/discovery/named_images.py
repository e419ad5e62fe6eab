"""Finds the images that one annotation file names by their paths."""

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from jaxinput.errors import DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery import image_files, pairing, split_names
from jaxinput.sources.discovery.listing import ANY_DEPTH, Listing, PathLike, some, spread
from jaxinput.sources.storage import Entry

_SAMPLES = 32
_LONGEST_TAIL = 4


class _Reading(NamedTuple):
    """Turns one of `names` into a path: its last `tail` parts (0: all), under `folder`."""

    folder: str
    names: Sequence[str]
    tail: int = 0

    def path(self, name: str) -> str:
        return paths.join(self.folder, "/".join(name.split("/")[-self.tail :]) if self.tail else name)


def find(
    listing: Listing,
    spellings: Sequence[Sequence[str]],
    annotations: str,
    given: PathLike | None,
    names_of: Callable[[str], Collection[str] | None] = lambda split: None,
) -> list[Entry]:
    """The file of each image. One that is missing gets the path where it should be.

    Args:
        spellings: One or more lists, each with a name for every image.
        annotations: The file that names them.
        given: The user's `images=`.
        names_of: The `key` of each image that another split's annotations name, or None if they are not known.
    """
    reading = _locate(listing, spellings, annotations, given)
    wanted = [reading.path(name) for name in reading.names]
    if given is None:
        _check_split(listing, reading, annotations, names_of)
    found = pairing.listed(listing, wanted)
    if None in found and not listing.refused:
        complete(listing, found, reading.names, reading.folder, wanted)
    listing.cover({paths.parent(path) for path in spread(wanted, 1024) if paths.is_inside(path, reading.folder)})
    return [entry or pairing.missing(path) for entry, path in zip(found, wanted, strict=True)]


def key(name: str) -> str:
    """What the names that different annotation files give to one image have in common."""
    return pairing.folded(paths.basename(name))


def with_suffixes(listing: Listing, names: list[str]) -> list[list[str]]:
    """The spellings for `find` of names that may leave the suffix out, as Open Images' do."""
    if not names or paths.suffix(names[0]) in image_files.SUFFIXES:
        return [names]
    groups = listing.by_suffix(ANY_DEPTH)
    near = {
        paths.stem(file.name): file.name
        for suffix in sorted(image_files.SUFFIXES)
        for file in groups.get(suffix, ())
        if split_names.in_path(listing.relative(file.path)) in ("", listing.split)
    }
    return [[near.get(name, f"{name}.jpg") for name in names], [f"{name}.png" for name in names], names]


def complete(
    listing: Listing, found: list[Entry | None], names: Sequence[str], folder: str, wanted: Sequence[str]
) -> None:
    """Fills the gaps in `found` with files under `folder` that are spelt otherwise, or lie at another depth."""
    taken = set(found)
    files = [file for file in listing.walk(folder) if file not in taken]
    gaps = [place for place, entry in enumerate(found) if entry is None]
    inside = [paths.relative(file.path, folder) for file in files]
    present = [paths.relative(entry.path, folder) for entry in found if entry]
    places = pairing.match([*present, *(names[gap] for gap in gaps)], [*present, *inside], listing.split)
    moved = []
    for gap, place in zip(gaps, places[len(present) :], strict=True):
        if place is not None and place >= len(present):
            file = found[gap] = files[place - len(present)]
            path = pairing.folded(paths.relative(file.path, folder))
            if pairing.folded(file.path) != pairing.folded(wanted[gap]) and not pairing.folded(
                f"/{names[gap]}"
            ).endswith(f"/{path}"):
                moved.append(listing.relative(file.path))
    if moved:
        listing.note(
            "images_found_elsewhere",
            f"Images are not in the folders that they are listed under, and were found by their names "
            f"({len(moved):,}: {some(moved)}).",
        )


def _check_split(
    listing: Listing, reading: _Reading, annotations: str, names_of: Callable[[str], Collection[str] | None]
) -> None:
    """One split may be drawn from another's folder. Or its own folder is missing, and other images have its names."""
    names = [name for name in spread(reading.names, _SAMPLES) if name]
    if not names:
        return
    path, top = reading.path(names[0]), paths.common_folder([annotations, reading.path(names[0])])
    meant = split_names.in_path(names[0]) or split_names.mentioned(paths.relative(annotations, top))
    found = split_names.in_path(paths.relative(path, top))
    if not (meant and found) or split_names.overlap(meant, paths.relative(paths.parent(path), top)):
        return
    folder, theirs = paths.parent(path), names_of(found)
    advice = f"Restore this split's own folder; or, if they are the right ones, pass images={folder!r}."
    if theirs is None:
        where = listing.relative(annotations)
        listing.note("two_readings", f"The images of {where} are taken from the folder of {found!r}. {advice}")
    elif 2 * sum(key(name) in theirs for name in names) > len(names):
        raise DataError(f"The only images of these names belong to the split {found!r}. {advice}", annotations)


def _locate(listing: Listing, spellings: Sequence[Sequence[str]], annotations: str, given: PathLike | None) -> _Reading:
    """Where the images are, judged by a sample of them: first by exact names, and then by any."""
    base, count = paths.parent(annotations), min(len(spellings[0]), _SAMPLES)
    tried: dict[str, None] = {}
    for score in (_score_exactly, _score_loosely):
        groups = (
            _likely_folders(listing, annotations)
            if given is None
            else [[image_files.given_folder(listing, given, base)]]
        )
        best: list[_Reading] = []
        most, tried = 0, {}
        for group in groups:
            folders = [folder for folder in group if folder not in tried]
            if score is _score_loosely and given is None and not paths.is_inside(paths.parent(base), listing.root):
                folders = [folder for folder in folders if folder != paths.parent(base)]  # It may be a whole disk.
            scores = [score(listing, folder, spellings) for folder in folders]
            tried.update(dict.fromkeys(group))
            if (found := max((number for number, _ in scores), default=0)) > most:
                most, best = found, [reading for number, reading in scores if number == found]
            if 2 * most > count:
                break
        if len({reading.folder for reading in best}) == 1:
            return best[0]
        if best:
            places = " and ".join(reading.folder for reading in best[:5])
            raise DataError(f"Images of these names are in {places}. Pass the right one as images=.", annotations)
    example = next(filter(None, itertools.chain(*spellings)), "")
    raise DataError(
        f"The images, such as {example!r}, are not in {' or '.join(list(tried)[:6])}. "
        + _advice(listing, example, tried),
        annotations,
    )


def _advice(listing: Listing, example: str, folders: dict[str, None]) -> str:
    stem = pairing.folded(paths.stem(paths.basename(example)))
    pictures = (file for folder in folders for file in image_files.images_in(listing, folder))
    if twin := next(
        (file for file in pictures if image_files.stem_key(file) == stem and file.name != paths.basename(example)), None
    ):
        return f"There is {twin.path}. If the images were converted or renamed, correct their names in this file."
    return image_files.PASS_IMAGES


def _likely_folders(listing: Listing, annotations: str) -> Iterator[Sequence[str]]:
    """Groups of equally likely folders, the likeliest first.

    The usual places are asked for by name, since the folders above them may be large or closed to listing.
    """
    base, name = paths.parent(annotations), paths.stem(paths.basename(annotations))
    ends = [name[match.end() :] for match in re.finditer(r"^|[-_. ]", name)]
    hints = [hint for hint in dict.fromkeys(ends + re.split(r"[-_. ]", name)) if hint.strip(".")][:12]
    usual = [form.format(hint) for hint in hints for form in ("{}", "images/{}", "{}/images", "{}_images", "images_{}")]
    if paths.is_remote(base):
        listing.listdir(base)
    for top in (base, paths.parent(base)):
        folders = [paths.join(top, folder) for folder in (*usual, ".", "images", "JPEGImages", "data")]
        if paths.is_remote(top) and listing.refused:
            yield from ([folder] for folder in folders)
            continue
        if paths.is_remote(top):
            listing.listdir(top)
        yield from ([entry.path] for folder in folders if (entry := listing.find(folder)) and entry.is_dir)
    is_apart = re.search("annot|label|json|meta", paths.basename(base).lower())
    others = list(listing.subfolders(base).values())
    others += listing.subfolders(paths.parent(base)).values() if is_apart else ()
    for folder in [folder for folder in others if paths.basename(folder).lower() in image_files.IMAGE_FOLDERS]:
        others += listing.subfolders(folder).values()
    yield [folder for folder in others if any(split_names.means(hint, paths.basename(folder)) for hint in hints)]
    yield others[:64]


def _score_exactly(listing: Listing, folder: str, spellings: Sequence[Sequence[str]]) -> tuple[int, _Reading]:
    """How many of the samples can be found in `folder`, and by which reading of their names."""
    best = 0, _Reading(folder, spellings[0])
    for names in spellings:
        samples = list(filter(None, spread(names, _SAMPLES)))
        depth = max((name.count("/") for name in samples), default=0)
        for tail in (0, *range(min(depth, _LONGEST_TAIL), 0, -1)):
            reading = _Reading(folder, names, tail)
            wanted = [reading.path(name) for name in samples]
            if paths.is_remote(folder):
                pairing.listed(listing, wanted)
            found = sum(entry is not None for entry in listing.storage.map(listing.find, wanted, near=folder))
            if found > best[0] and not (tail and _confuses(reading)):
                best = found, reading
            if best[0] == len(samples) > 0:
                return best
    return best


def _score_loosely(listing: Listing, folder: str, spellings: Sequence[Sequence[str]]) -> tuple[int, _Reading]:
    files = [paths.relative(file.path, folder) for file in listing.walk(folder)]
    scores = []
    for names in spellings:
        places = [place for place in pairing.match(names, files, listing.split) if place is not None]
        found = len(places) * min(len(names), _SAMPLES) // len(names) if 2 * len(places) >= len(names) else 0
        inner = paths.common_folder(paths.join(folder, files[place]) for place in places) if found else folder
        scores.append((found, _Reading(inner, names)))
    return max(scores, key=lambda score: score[0])


def _confuses(reading: _Reading) -> bool:
    """Whether cutting the names short would give two images one file."""
    names = set(reading.names)
    return len({tuple(name.split("/")[-reading.tail :]) for name in names}) < len(names)
