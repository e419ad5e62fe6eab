"""What COCO files hold besides boxes and masks: keypoints, captions, panoptic segments and LVIS's lists of classes."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from jaxinput.errors import DataError
from jaxinput.ops.map_codecs import Coding
from jaxinput.sources import paths
from jaxinput.sources.discovery import image_files, pairing
from jaxinput.sources.discovery.listing import Listing, PathLike, spread
from jaxinput.sources.indexing.table import MAX_KEYPOINTS
from jaxinput.sources.map_files import MapFiles

_NUMBERS = msgspec.json.Decoder(list[Any] | None)


def keypoints(raw: Any) -> bytes | None:
    """float32 (y, x, visibility) from COCO's flat (x, y, visibility). None if they are not such triples."""
    try:
        values = np.array(_NUMBERS.decode(raw) or (), np.float64).reshape(-1, 3)
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None
    if len(values) > MAX_KEYPOINTS or not (np.abs(values) < 1e18).all():
        return None
    return values[:, [1, 0, 2]].astype(np.float32).tobytes()


def segment_maps(listing: Listing, names: Sequence[str], annotations: str, given: PathLike | None) -> MapFiles:
    """The PNG files that a panoptic file names. They lie in a folder that is named as it is."""
    base, stem = paths.parent(annotations), paths.stem(annotations)
    usual = [stem, paths.join(stem, paths.basename(stem)), paths.join(paths.parent(base), paths.basename(stem))]
    sample = spread(list(filter(None, names)), 8)

    def holding(folders: Sequence[str]) -> list[str]:
        return [folder for folder in folders if any(listing.find(paths.join(folder, name)) for name in sample)]

    if given is not None:
        found = [image_files.given_folder(listing, given, base)]
    else:
        found = holding(usual)[:1] or holding([base, *listing.subfolders(base).values()])
    if len(found) != 1:
        places = f"are in {' and '.join(found[:5])}" if found else f"are not in {stem}"
        raise DataError(
            f"The segments' PNG files, such as {sample[0]!r}, {places}. Pass their folder as maps=.", annotations
        )
    files = pairing.or_missing(listing, [paths.join(found[0], name or ".") for name in names])
    own = [file if name else None for file, name in zip(files, names, strict=True)]
    return MapFiles(listing, own, Coding("segments"), base)
