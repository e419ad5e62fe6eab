"""Image files into uint8 RGB arrays. The format is read from the bytes, never from a name."""

import contextlib
import io
import re
import struct
from collections.abc import Iterator

import numpy as np
import simplejpeg
from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    Jpeg2KImagePlugin,
    PngImagePlugin,
    PpmImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from jaxinput import counters
from jaxinput.errors import MAX_PIXELS, DataError

_JPEG = b"\xff\xd8"
# Opened by class, since `Image.open` would also try formats that run other programs.
_FORMATS: dict[bytes, type[ImageFile]] = {
    _JPEG: JpegImageFile,
    rb"\x89PNG": PngImagePlugin.PngImageFile,
    rb"RIFF....WEBP": WebPImagePlugin.WebPImageFile,
    rb"GIF8[79]a": GifImagePlugin.GifImageFile,
    rb"BM.{12}[\x0c-\x7c]\0\0\0": BmpImagePlugin.BmpImageFile,
    rb"II[*+]\0|MM\0[*+]": TiffImagePlugin.TiffImageFile,
    rb"....ftyp(?:....){0,8}avi[fs]": AvifImagePlugin.AvifImageFile,
    rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ": Jpeg2KImagePlugin.Jpeg2KImageFile,
    rb"P[1-6]\s+[#0-9]": PpmImagePlugin.PpmImageFile,
}
#: The formats that decode, for messages.
FORMAT_NAMES = "JPEG, PNG, WebP, AVIF, GIF, BMP, TIFF, JPEG 2000 or PPM"
_REPLACE = "Replace the image, or leave it out with on_error='skip'."

_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_APP0, _APP1, _START_OF_SCAN, _END_OF_IMAGE = 0xE0, 0xE1, 0xDA, 0xD9
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_FRAMES = (*_SEQUENTIAL_FRAMES, 0xC2)
_ORIENTATION_TAG = 0x0112


def is_image(head: bytes) -> bool:
    """Whether a file that starts with these 64 bytes is in a format that decodes."""
    return _format_of(head) is not None


def image_size(data: bytes, *, orientation: int = 1) -> tuple[int, int]:
    """The height and width that `decode` would give, from the header alone."""
    size = jpeg_size(data)
    if size is None:
        with _opened(data) as image:
            size = image.height, image.width
    return (size[1], size[0]) if orientation > 4 else size


def exif_orientation(data: bytes) -> int:
    """The EXIF orientation, 1 to 8; 1 if there is none. Also 1 for TIFF, which always decodes upright."""
    if data[:2] == _JPEG:
        for marker, start, end in _segments(data):
            if marker == _APP1 and data[start + 4 : start + 10] == b"Exif\0\0":
                return _orientation_in(data[start + 10 : end])
            if marker in _FRAMES:
                break
    elif data[4:8] == b"ftyp" or (data[:4] in (b"\x89PNG", b"RIFF") and (b"eXIf" in data or b"EXIF" in data)):
        with contextlib.suppress(DataError), _opened(data) as image:
            return _orientation_in(image.info.get("exif", b"").removeprefix(b"Exif\0\0"))
    return 1


def decode(data: bytes, *, orientation: int = 1, min_size: tuple[int, int] | None = None) -> np.ndarray:
    """Decodes to C-contiguous uint8 [H, W, 3], turned upright by the EXIF `orientation`.

    Grey is replicated, alpha discarded, 16 bits cut to the upper 8, and an animation gives its first frame.
    With `min_size`, an upright (height, width), a JPEG may come at 1/2, 1/4 or 1/8 of its size, rounded up.
    """
    size = jpeg_size(data)
    if size is None:
        pixels = _decode_with_pillow(data)
    elif min_size is None:
        pixels = _decode_jpeg(data, 0, 0)
    else:
        pixels = _decode_jpeg(data, *_reduced(size, min_size[::-1] if orientation > 4 else min_size))
    return pixels if orientation == 1 else upright(pixels, orientation)


def decode_nonzero(data: bytes) -> np.ndarray:
    """Decodes to uint8 [H, W]: 1 where the grey value, the palette index or any colour is not 0."""
    with _opened(data) as image:
        values = np.asarray(image)
        if values.ndim == 3:
            values = values[..., : 1 if image.mode in ("LA", "PA") else 3].max(axis=2)
        return (values != 0).view(np.uint8)


def decode_values(data: bytes) -> np.ndarray:
    """Decodes to int32 [H, W]: the grey values or the palette indexes, as they are stored."""
    with _opened(data) as image:
        values = np.asarray(image).astype(np.int32)
    if values.ndim == 3 and (values[..., :3] != values[..., :1]).any():
        raise DataError("The label map has colours, not one number a pixel. Turn it off with keys={'label_map': None}.")
    return values if values.ndim == 2 else np.ascontiguousarray(values[..., 0])


def has_colour_channels(data: bytes) -> bool:
    with _opened(data) as image:
        return image.mode[0] in "RP"


def has_16_bits(data: bytes) -> bool:
    """Whether the image has 16 bits a channel, of which `decode` keeps the upper 8."""
    if data[:2] == _JPEG:
        return False
    with _opened(data) as image:
        return _has_16_bits(image) or any(";16" in str(tile.args) for tile in image.tile if image.format != "BMP")


def check_size(height: int, width: int) -> None:
    """Refuses an empty image and one past the pixel limit."""
    if height < 1 or width < 1:
        raise DataError(f"The image is {width}x{height}, so it has no pixels. {_REPLACE}")
    if height * width > MAX_PIXELS:
        raise DataError(
            f"The image is {width}x{height}, past the limit of {MAX_PIXELS // 10**6} megapixels. "
            "Scale it down or cut it into tiles."
        )


def jpeg_size(data: bytes, *, strict: bool = False) -> tuple[int, int] | None:
    """None where TurboJPEG does not know the header, as with unusual chroma sampling, or with `strict`, warns of it."""
    if data[:2] != _JPEG:
        return None
    try:
        height, width, _, _ = simplejpeg.decode_jpeg_header(data, strict=strict)
    except (ValueError, KeyError):
        return None
    if height < 1 or width < 1:
        return None
    check_size(height, width)
    return height, width


def _reduced(size: tuple[int, int], least: tuple[int, ...]) -> tuple[int, int]:
    for factor in (8, 4, 2):
        height, width = -(-size[0] // factor), -(-size[1] // factor)
        if height >= least[0] and width >= least[1]:
            return height, width
    return 0, 0


def _decode_jpeg(data: bytes, height: int, width: int) -> np.ndarray:
    try:
        return simplejpeg.decode_jpeg(data, min_height=height, min_width=width)
    except ValueError:
        data = _tidied(data)
    try:
        try:
            return simplejpeg.decode_jpeg(data, min_height=height, min_width=width)
        except ValueError as error:
            if "extraneous bytes" not in str(error):
                raise
        pixels = simplejpeg.decode_jpeg(data, min_height=height, min_width=width, strict=False)
    except ValueError as error:
        raise DataError(f"The JPEG is damaged ({error}). {_REPLACE}") from error
    counters.count("stray_jpeg_bytes", "A JPEG has stray bytes after its pixel data, which were ignored.")
    return pixels


def _tidied(data: bytes) -> bytes:
    """The JPEG without harmless oddities, which hide damage: libjpeg reports only its first complaint."""
    parts, sequential = [_JPEG], False
    for marker, start, end in _segments(data):
        segment = data[start:end]
        sequential |= marker in _SEQUENTIAL_FRAMES
        if marker == _APP0 and segment[4:9] == b"JFIF\0":
            segment = segment[:9] + b"\x01" + segment[10:]  # The only major version.
        elif marker == _START_OF_SCAN:
            if sequential:  # Some phones write zeros for these fixed values.
                segment = segment[:-3] + b"\x00\x3f\x00"
            if following := _MARKER.search(data, end):
                segment += data[end : following.start()]
        parts.append(segment)
        if marker == _END_OF_IMAGE:
            return b"".join(parts)
    raise DataError(f"The JPEG is truncated: it ends after {len(data)} bytes, before its end marker. {_REPLACE}")


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each JPEG segment. A scan's pixel data follows its end."""
    end = 2
    while match := _MARKER.search(data, end):
        start = match.start()
        marker = data[start + 1]
        if marker == _END_OF_IMAGE:
            yield marker, start, start + 2
            return
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        yield marker, start, end


def _orientation_in(exif: bytes) -> int:
    order = "<" if exif[:2] == b"II" else ">"
    with contextlib.suppress(struct.error):
        (directory,) = struct.unpack_from(order + "I", exif, 4)
        (entries,) = struct.unpack_from(order + "H", exif, directory)
        for offset in range(directory + 2, directory + 2 + 12 * entries, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, offset)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("H" if kind == 3 else "I"), exif, offset + 8)
                return value if 1 <= value <= 8 else 1
    return 1


def _format_of(data: bytes) -> type[ImageFile] | None:
    return next((kind for start, kind in _FORMATS.items() if re.match(start, data, re.DOTALL)), None)


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[ImageFile]:
    kind = _format_of(data)
    if kind is None:
        found = f"starts with {bytes(data[:24])!r}" if len(data) else "is empty"
        raise DataError(f"The image is not a {FORMAT_NAMES}: it {found}. {_REPLACE}")
    try:
        with kind(io.BytesIO(data)) as image:
            check_size(image.height, image.width)
            yield image
    except DataError:
        raise
    except Exception as error:  # Pillow's parsers fail in a dozen ways, down to struct.error and KeyError.
        raise DataError(f"The {kind.format} is truncated or damaged ({error}). {_REPLACE}") from error


def _has_16_bits(image: ImageFile) -> bool:
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")


def _decode_with_pillow(data: bytes) -> np.ndarray:
    with _opened(_tidied(data) if data[:2] == _JPEG else data) as image:
        if _has_16_bits(image):
            return np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, axis=2)
        if image.mode in ("I", "F"):
            raise DataError("The image has signed or 32-bit pixels of unknown range. Save it with 8 or 16 bits.")
        image.load()
        image.info.pop("transparency", None)
        rgb: Image.Image = image if image.mode == "RGB" else image.convert("RGB")
        return np.array(rgb)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if not 1 <= orientation <= 8:
        raise DataError(f"The orientation is {orientation}, but EXIF orientations run from 1 to 8.")
    if orientation > 4:
        pixels = pixels.transpose(1, 0, 2)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return np.ascontiguousarray(pixels)
