"""A video file whose frames are decoded only when they are asked for, from the key frame before them."""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxinput.errors import ConfigError, DataError, StorageError
from jaxinput.ops import codecs

#: Gives a local path or a file object.
Opener = Callable[[], Any]

_MAX_CLIP_BYTES = 1 << 31
_KEYS_TRIED = 3
# H.264 and HEVC predict a frame from at most so many others.
_MOST_REFERENCES = 16
# An MPEG-4 packet this short may say that its frame is not coded, and the decoder then gives none.
_UNCODED_BYTES = 8
# Playlists and other formats that name further files or URLs are not among these.
_CONTAINERS = {"format_whitelist": "mov,mp4,m4a,3gp,3g2,mj2,matroska,webm,avi", "protocol_whitelist": "file"}


class Timeline(NamedTuple):
    """What one pass over a file's packets tells."""

    #: Frames, and the upright height and width.
    shape: tuple[int, int, int]
    #: Anticlockwise quarter turns that make a frame upright.
    turns: int
    #: The time of each frame, in the order shown.
    times: np.ndarray
    #: [K, 3], for each key frame: the number of the first frame that it leads to, its own time, and the timestamp
    #: that a seek finds it by. Frames before the first are found by counting.
    keys: np.ndarray
    #: Whether a frame's time is its packet's offset in the file, for want of reliable timestamps. Those do not rise.
    uses_offsets: bool


class _Packet(NamedTuple):
    pts: Any
    dts: Any
    offset: Any
    size: int
    is_key: bool
    is_hidden: bool


class StoredVideo:
    """Stands for uint8 [T, H, W, 3]. Indexing its first axis decodes those frames, and `np.asarray` all."""

    dtype, ndim = np.dtype(np.uint8), 4

    def __init__(self, opener: Opener, timeline: Timeline) -> None:
        self.opener, self.timeline, self.shape = opener, timeline, (*timeline.shape, 3)

    def __repr__(self) -> str:
        return f"<stored video of {list(self.shape)}>"

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        first, *rest = key if isinstance(key, tuple) else (key,)
        if first is Ellipsis or first is None:
            return self[:][key]
        chosen = np.array(range(len(self))[first], int) if isinstance(first, slice) else np.arange(len(self))[first]
        wanted, order = np.unique(chosen, return_inverse=True)
        frames = self._frames(wanted.tolist())
        frames = frames if np.array_equal(wanted, chosen) else frames[order.reshape(np.shape(chosen))]
        return frames[(*[slice(None)] * np.ndim(chosen), *rest)]

    def content(self) -> bytes:
        """The file's bytes."""
        file = self.opener()
        with open(file, "rb") if isinstance(file, str) else file as stream:
            return stream.read()

    def _frames(self, wanted: list[int]) -> np.ndarray:
        if len(wanted) * int(np.prod(self.shape[1:])) > _MAX_CLIP_BYTES:
            raise DataError(f"{len(wanted):,} frames of this video take over 2 GiB. Choose a clip with num_frames.")
        out, done = np.empty((len(wanted), *self.shape[1:]), np.uint8), 0
        with _opened(self.opener) as (container, stream):
            for done, frame in enumerate(_found(container, stream, self.timeline, wanted), 1):
                pixels = np.rot90(frame.to_ndarray(format="rgb24"), self.timeline.turns)
                if frame.is_corrupt or pixels.shape != self.shape[1:]:
                    raise DataError(f"Frame {wanted[done - 1]} is damaged, or has another size than the first.")
                out[done - 1] = pixels
        if done < len(wanted):
            raise DataError(f"Frame {wanted[done]} of {len(self)} cannot be decoded. The video is cut off or damaged.")
        return out


def _found(container: Any, stream: Any, timeline: Timeline, wanted: list[int]) -> Iterator[Any]:
    """A frame that is stored after a key frame but shown before it, in an open group, needs the key frame before."""
    frames, reached = _decoded(_packets(container, stream, timeline.uses_offsets)), 0
    for number in wanted:
        keys, time = timeline.keys[: timeline.keys[:, 0].searchsorted(number, "right")], int(timeline.times[number])
        if not len(keys):
            frame = next(itertools.islice(frames, number - reached, None), None)
        else:
            frames = _seek(container, stream, timeline, keys, number) if keys[-1, 0] > reached else frames
            frame = next((each for each in frames if each.pts == time), None)
        if frame is None:
            return
        reached = number + 1
        yield frame


def _seek(container: Any, stream: Any, timeline: Timeline, keys: np.ndarray, number: int) -> Iterator[Any]:
    """The frames from no later than `number` on. A container may seek past its mark, and is then asked for less."""
    for _, time, mark in keys[: -_KEYS_TRIED - 1 : -1].tolist():
        frames = _from_key(container, stream, time, mark, timeline.uses_offsets)
        if (first := next(frames, None)) is None or first.pts is None:
            continue
        if first.pts not in timeline.times[number + 1 :] if timeline.uses_offsets else first.pts <= time:
            return itertools.chain([first], frames)
    container.seek(min(int(keys[0, 2]), 0), stream=stream, backward=True)
    return _decoded(_packets(container, stream, timeline.uses_offsets))


def _from_key(container: Any, stream: Any, time: int, mark: int, uses_offsets: bool) -> Iterator[Any]:
    """Where the container seeks short of the key frame, the packets before it are not decoded."""
    container.seek(mark, stream=stream, backward=True)
    packets = _packets(container, stream, uses_offsets)
    return _decoded(itertools.dropwhile(lambda each: each.pts is None or each.pts < time, packets))


def _packets(container: Any, stream: Any, uses_offsets: bool) -> Iterator[Any]:
    for packet in container.demux(stream):
        if uses_offsets:
            packet.pts = packet.pos  # The decoder hands it on to the packet's frame.
        yield packet


def _decoded(packets: Iterator[Any]) -> Iterator[Any]:
    return (frame for packet in packets for frame in packet.decode())


def scan(opener: Opener) -> Timeline:
    """Reads all packets, and decodes a few frames. Only a file whose packets do not tell enough is decoded whole."""
    with _opened(opener) as (container, stream):
        packets = [
            _Packet(each.pts, each.dts, each.pos, each.size, each.is_keyframe, each.is_discard)
            for each in container.demux(stream)
            if each.size
        ]
    with _opened(opener) as (container, stream):
        if (first := next(container.decode(stream), None)) is None:
            raise DataError("The video has no frame that can be decoded.")
        codecs.check_size(first.height, first.width)
        turns = round(first.rotation / 90) % 4
        size = (first.width, first.height) if turns % 2 else (first.height, first.width)
        is_reliable = _is_reliable(container, stream, packets, first.pts)
    if not is_reliable:
        times, keys = _decoded_timeline(opener, packets)
        return Timeline((len(times), *size), turns, times, keys, uses_offsets=True)
    times = np.sort([each.pts for each in packets if not each.is_hidden and each.pts >= first.pts])
    marks = np.sort([each.pts for each in packets if each.is_key])
    keys = np.stack([times.searchsorted(marks), marks, marks], axis=1)
    return Timeline((len(times), *size), turns, times, keys, uses_offsets=False)


def _is_reliable(container: Any, stream: Any, packets: list[_Packet], start: int | None) -> bool:
    """Whether each packet gives a frame at its time, and decoding can begin at those that are marked as key frames."""
    codec, times = stream.codec_context, [each.pts for each in packets if not each.is_hidden]
    if any(each.pts is None for each in packets) or len(set(times)) < len(times) or start not in times:
        return False
    if container.format.name == "avi" and (codec.has_b_frames or times != sorted(times)):  # It stores no times.
        return False
    if not packets[0].is_key or (codec.name == "mpeg4" and any(each.size <= _UNCODED_BYTES for each in packets)):
        return False
    # With intra refresh, such a packet only begins to rebuild the picture, and the decoder holds its frame back.
    marks = [each.pts for each in packets[1:] if each.is_key and not each.is_hidden and codec.name == "h264"]
    for mark in {*marks[:1], *marks[-1:]}:
        frame = next(_from_key(container, stream, mark, mark, uses_offsets=False), None)
        if frame is None or frame.pts is None or frame.pts > mark:
            return False
    return True


def _decoded_timeline(opener: Opener, packets: list[_Packet]) -> tuple[np.ndarray, np.ndarray]:
    """The frames' offsets, and those key frames from which a seek is seen to give the frames of a plain decode."""
    with _opened(opener) as (container, stream):
        frames = _decoded(_packets(container, stream, uses_offsets=True))
        plain = [(-1 if frame.pts is None else frame.pts, _checksum(frame)) for frame in frames]
        numbers, first = {}, 0
        for number, (time, _) in enumerate(plain):  # Frames that share an offset, or lack one, can only be counted.
            first = number + 1 if time in numbers or time < 0 else first
            numbers[time] = number
        marked = [each for each in packets if each.is_key and each.offset in numbers]
        starts = [*(numbers[each.offset] for each in marked), *[len(plain)] * _KEYS_TRIED]
        keys: list[tuple[int, int, int]] = []
        for place, each in enumerate(marked):
            if starts[place] < first or (mark := each.pts if each.dts is None else each.dts) is None:
                continue
            frames = _from_key(container, stream, each.offset, mark, uses_offsets=True)
            with contextlib.suppress(require_av().FFmpegError):
                start = _agrees_from(frames, plain, numbers, range(starts[place], starts[place + _KEYS_TRIED]))
                if start is not None and (not keys or start > keys[-1][0]):
                    keys.append((start, each.offset, mark))
    return np.array([time for time, _ in plain], np.int64), np.array(keys, np.int64).reshape(-1, 3)


def _agrees_from(
    frames: Iterator[Any], plain: list[tuple[int, int]], numbers: dict[int, int], among: range
) -> int | None:
    """The first number in `among` from which the frames equal the plain ones, for as long as any is referred to."""
    start, run = among.start, 0
    for frame in itertools.islice(frames, len(among) + 2 * _MOST_REFERENCES):
        if (number := numbers.get(frame.pts, -1)) < among.start or _checksum(frame) != plain[number][1]:
            run = 0
            continue
        start, run = (start, run + 1) if run and number == start + run else (number, 1)
        if run == _MOST_REFERENCES or number == len(plain) - 1:
            return start if start in among else None
    return None


def _checksum(frame: Any) -> int:
    """Of the stored samples where PyAV gives those as an array, since RGB costs three times the decoding."""
    is_plain = frame.format.name in ("yuv420p", "yuvj420p") and frame.width % 2 == frame.height % 2 == 0
    return zlib.crc32(np.ascontiguousarray(frame.to_ndarray(format=None if is_plain else "rgb24")).data)


def require_av() -> Any:
    try:
        import av
    except ImportError:
        raise ConfigError("Video files need PyAV: pip install 'jaxinput[video]'.") from None
    return av


@contextlib.contextmanager
def _opened(opener: Opener) -> Iterator[tuple[Any, Any]]:
    av = require_av()
    # Tags need not be UTF-8. From 19 on, PyAV accepts that and has no such option.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        with av.open(opener(), "r", container_options=_CONTAINERS, **lenient) as container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise DataError("The file has no video that can be decoded.")
            stream.codec_context.thread_count = 1  # The loader's workers use the cores.
            yield container, stream
    except (StorageError, DataError):
        raise
    except (av.FFmpegError, EOFError) as error:
        raise DataError(
            f"The video is cut off or damaged ({getattr(error, 'strerror', error)}). Copy it again."
        ) from None
