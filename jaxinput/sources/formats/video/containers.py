"""Tells a cut-off video by the lengths that its container declares. FFmpeg would give it as a shorter one."""

from collections.abc import Callable

from jaxinput.errors import DataError

_MOST_BOXES = 64
_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"skip", b"wide", b"uuid", b"meta", b"sidx")


def check_whole(read: Callable[[int, int], bytes], size: int) -> None:
    if (declared := _declared_size(read, size)) > size:
        raise DataError(f"The video is cut off: it has {size:,} of at least {declared:,} bytes. Copy it again.")


def _declared_size(read: Callable[[int, int], bytes], size: int) -> int:
    head = read(0, min(size, 128))
    if head.startswith(b"RIFF"):
        length = int.from_bytes(head[4:8], "little")
        return length + 8 if length < 2**32 - 1 else 0
    if head.startswith(b"\x1a\x45\xdf\xa3") and 0 < (at := head.find(b"\x18\x53\x80\x67") + 4) < len(head) and at > 4:
        width = 9 - head[at].bit_length()  # Matroska's segment. Its length is all ones if it is unknown.
        mask = (1 << 7 * width) - 1
        length = int.from_bytes(head[at : at + width]) & mask
        return at + width + length if length != mask else 0
    at = 0
    for _ in range(_MOST_BOXES):
        box = read(at, min(size - at, 16)) if at < size else b""
        length = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4])
        if box[4:8] not in _MP4_BOXES or length < 8:
            break
        at += length
    return at
