"""The one report of the files that a reader has not claimed."""

import functools
from collections.abc import Iterator

from jaxinput.file_usage import FileUsage, Leftover
from jaxinput.sources import paths
from jaxinput.sources.discovery import image_files, signatures, split_names
from jaxinput.sources.discovery.listing import ANY_DEPTH, OTHER_SPLIT, Listing, Reason, by_folder, some, spread
from jaxinput.sources.storage import Entry

_EXAMPLES = 11
# Of many files with one suffix, so many are looked into. Each of the others is taken to be like the one before it.
_SNIFFED = 256


def account(listing: Listing) -> FileUsage:
    """Sorts the unclaimed files by why they are left, and notes in the listing those that could matter."""

    @functools.cache
    def of_folder(folder: str) -> Reason | None:
        if (
            folder in listing.reasons
            or not paths.is_inside(paths.parent(folder), listing.root)
            or folder == listing.root
        ):
            return listing.reasons.get(folder)
        name = paths.basename(folder)
        if listing.split and split_names.is_split(name) and split_names.mentioned(name) != listing.split:
            return OTHER_SPLIT
        return of_folder(paths.parent(folder))

    left: dict[Reason, list[Entry]] = {}
    unexplained: dict[str, list[Entry]] = {}
    for file in _files(listing):
        if file.path not in listing.claimed:
            if reason := listing.reasons.get(file.path) or of_folder(file.path.rpartition("/")[0]):
                left.setdefault(reason, []).append(file)
            else:
                unexplained.setdefault(paths.suffix(file.path), []).append(file)
    for suffix, files in unexplained.items():
        is_image = suffix in image_files.SUFFIXES
        sample = [group[0] for group in by_folder(files).values()] if is_image else spread(files, _SNIFFED)
        found = listing.storage.map(functools.partial(signatures.reason_for, listing), sample, near=files[0].path)
        reasons = dict(zip(sample, found, strict=True))
        reason = reasons[files[0]]
        for file in files:
            left.setdefault(reason := reasons.get(file, reason), []).append(file)

    leftovers = []
    for reason, files in left.items():
        examples = [listing.relative(file.path) for file in sorted(files[:4096])[:_EXAMPLES]]
        leftovers.append(
            Leftover(reason.kind, reason.text, len(files), examples[:-1] if len(files) >= _EXAMPLES else examples)
        )
        if reason.advice:
            listing.note(reason.kind, f"{reason.text} are left out ({len(files):,}: {some(examples)}). {reason.advice}")
    if listing.refused:
        listing.note(
            "listing_refused",
            f"Listing is not allowed in {some(sorted(listing.refused))}, so class lists, other splits and unused "
            "files there are not seen.",
        )
    return FileUsage(len(listing.claimed), sorted(leftovers, key=lambda leftover: -leftover.count))


def _files(listing: Listing) -> Iterator[Entry]:
    yield from listing.files(ANY_DEPTH)
    named = {entry.path for entry in listing.entries}
    folders = [entry.path for entry in listing.entries if entry.is_dir]
    for folder in dict.fromkeys(listing.covered):
        if not any(paths.is_inside(folder, top) for top in folders):
            yield from (entry for entry in listing.listdir(folder) if not entry.is_dir and entry.path not in named)
