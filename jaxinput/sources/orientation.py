"""Whether an image's EXIF orientation is applied."""

from jaxinput.errors import ConfigError
from jaxinput.ops import codecs

_SETTINGS = ("auto", "apply", "ignore")


def check_setting(exif: str) -> str:
    """Returns the user's `exif=` if it is one that we know."""
    if exif not in _SETTINGS:
        raise ConfigError(f"exif must be 'auto', 'apply' or 'ignore', not {exif!r}.")
    return exif


def orient(
    data: bytes, *, exif: str, loose: bool, annotated: tuple[int, int] | None = None
) -> tuple[int, tuple[int, int]]:
    """The orientation to apply to an encoded image (1 for none), and its height and width after that.

    With `exif="auto"` the `annotated` height and width decide where they tell, which is for a quarter turn
    of an image that is not square. Otherwise a `loose` image file is turned, and one inside a record is not.
    """
    height, width = stored = codecs.image_size(data)
    turned = height != width and annotated == (width, height)
    if exif == "ignore" or (exif == "auto" and not loose and not turned):
        return 1, stored
    tag = codecs.exif_orientation(data)
    if tag < 5:
        return (tag if loose or exif == "apply" else 1), stored
    if exif == "auto" and height != width and annotated == stored:
        return 1, stored
    return tag, (width, height)
