"""What an HDF5 file does not say: which datasets hold the pictures and labels, and what their axes mean."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from jaxinput.errors import ConfigError, DataError
from jaxinput.sources.discovery import split_names, splits
from jaxinput.sources.formats.hdf5 import access

PICTURES = ("video", "image")
#: Stands for the picture's field until its axes show which of the two it is.
PICTURE = "_picture"

_PICTURE_NAMES = {"image", "img", "video", "clip", "frame", "rgb", "x", "data", "input", "feature"}
_LABEL_NAMES = {"label", "y", "target"}
_MOST_LISTED = 12


def listing(found: Mapping[str, Any]) -> str:
    """The datasets with their shapes, for a message."""
    shown = [f"{name!r} {list(item.shape or ())}" for name, item in list(found.items())[:_MOST_LISTED]]
    return (", ".join(shown) or "none") + (f" and {len(found) - len(shown)} more" if len(found) > len(shown) else "")


def is_encoded(dataset: Any) -> bool:
    """Whether each element is a run of bytes, as image files are stored."""
    element = access.h5py().check_vlen_dtype(dataset.dtype)
    return dataset.ndim == 1 and getattr(element, "itemsize", None) == 1


def find_fields(found: Mapping[str, Any], split: str | None, where: str) -> dict[str, str]:
    """The picture's dataset, and the label's if one beside it is named so."""
    names = [name for name, item in found.items() if is_encoded(item) or (item.ndim > 2 and item.dtype.kind in "uif")]
    if names:
        names = splits.choose(split_names.group(names), split, where)
    names = [name for name in names if _meaning(name) in _PICTURE_NAMES] or names
    labels = [name for name in found if _meaning(name) in _LABEL_NAMES and name not in names]
    labels = [name for name in labels if names and _place(name) == _place(names[0])]
    if len(names) != 1 or len(labels) > 1:
        raise DataError(
            f"It is not plain which datasets hold the pictures and the labels. The datasets are: {listing(found)}. "
            'Name them, as in fields={"video": NAME, "label": NAME}. Links to other files are not followed.'
        )
    return {PICTURE: names[0], **({"label": labels[0]} if labels else {})}


def beside(found: Mapping[str, Any], picture: str) -> dict[str, Any]:
    """The other datasets of the picture's place and length."""
    length = found[picture].shape[:1]
    near = (name for name in found if name != picture and _place(name) == _place(picture))
    return {name: found[name] for name in near if (found[name].shape or ())[:1] == length}


def check_axes(axes: object) -> None:
    letters = axes.removeprefix("N") if isinstance(axes, str) else ""
    if len(set(letters)) < len(letters) or not set("HW") <= set(letters) <= set("THWC"):
        raise ConfigError(
            f'axes={axes!r} is not valid. Give a letter for each axis, as in "NTHWC": N for the records (first, or '
            "absent if a file is one record), T for frames, H for rows, W for columns and C for channels."
        )


def guess_axes(name: str, shapes: Collection[tuple[int, ...]], *, field: str, labels: int | None) -> str:
    """The letters of the picture's axes, from its `shapes` in all files and the number of `labels` in the first."""
    first = next(iter(shapes))
    if len(first) in (3, 4, 5) and all(len(shape) == len(first) for shape in shapes):
        single = labels == 1 and first[0] != 1
        layouts = {
            3: ["HWC", "CHW", "NHW"] if labels is None or single else ["NHW"],
            4: ["THWC", "CTHW", "TCHW", "NTHW"] if single or field == "video" else ["NHWC", "NCHW", "NTHW"],
            5: ["NTHWC", "NCTHW", "NTCHW"],
        }[len(first)]
        for channels in (3, 1, 4):
            fits = [
                axes
                for axes in layouts
                if "C" in axes and all(shape[axes.index("C")] == channels for shape in shapes)
                if channels == 3 or axes[-1] == "C" or (channels == 1 and axes[0] == "N")
            ]
            if len(fits) == 1 or (fits and fits[0][-1] == "C"):
                return fits[0]
            if fits:
                break
        if "C" not in layouts[-1] and not fits:
            return layouts[-1]
    raise DataError(
        f'It is not plain what the axes of {name!r} {list(first)} mean. Say so, as in axes="NTHWC" or axes="NCHW".'
    )


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _meaning(name: str) -> str:
    words = [word for word in _words(name.rpartition("/")[2]) if word != "set" and not split_names.is_split(word)]
    return " ".join(words).removesuffix("s")


def _place(name: str) -> tuple[str, str]:
    return name.rpartition("/")[0], split_names.mentioned(name)
