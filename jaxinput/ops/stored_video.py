"""A video file whose frames are decoded only when they are asked for, from the key frame before them."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxinput.errors import ConfigError, DataError, StorageError
from jaxinput.ops import codecs

#: Gives a local path or a file object.
Opener = Callable[[], Any]

_MAX_CLIP_BYTES = 1 << 31
# Playlists and other formats that name further files or URLs are not among these.
_CONTAINERS = {"format_whitelist": "mov,mp4,m4a,3gp,3g2,mj2,matroska,webm,avi", "protocol_whitelist": "file"}


class Timeline(NamedTuple):
    """What one pass over a file's packets tells."""

    #: Frames, and the upright height and width.
    shape: tuple[int, int, int]
    #: Anticlockwise quarter turns that make a frame upright.
    turns: int
    #: The times of the frames, in the order shown, and of the key frames. Both are empty where frames can only
    #: be counted. Those of an avi only name its frames, and need not rise between two key frames.
    times: np.ndarray
    keys: np.ndarray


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
            found = (
                self._by_time(container, stream, wanted)
                if len(self.timeline.keys)
                else _by_count(container, stream, wanted)
            )
            for done, frame in enumerate(found, 1):
                pixels = np.rot90(frame.to_ndarray(format="rgb24"), self.timeline.turns)
                if frame.is_corrupt or pixels.shape != self.shape[1:]:
                    raise DataError(f"Frame {wanted[done - 1]} is damaged, or has another size than the first.")
                out[done - 1] = pixels
        if done < len(wanted):
            raise DataError(f"Frame {wanted[done]} of {len(self)} cannot be decoded. The video is cut off or damaged.")
        return out

    def _by_time(self, container: Any, stream: Any, wanted: list[int]) -> Iterator[Any]:
        keys, reached = self.timeline.keys, None
        frames: Iterator[Any] = iter(())
        for time in self.timeline.times[wanted].tolist():
            key = max(int(keys.searchsorted(time, "right")) - 1, 0)
            if reached is None or keys[key] > reached:
                frames = _from_key(container, stream, keys[: key + 1], time)
            frame = next((each for each in frames if each.pts == time), None)
            if frame is None:
                return
            reached = time + 1
            yield frame


def _from_key(container: Any, stream: Any, keys: np.ndarray, time: int) -> Iterator[Any]:
    """The frames from no later than `time` on. A container may seek past its mark, and is then asked for less."""
    for mark in (*keys[:-4:-1].tolist(), min(int(keys[0]), 0)):
        container.seek(mark, stream=stream, backward=True)
        frames = container.decode(stream)
        if (first := next(frames, None)) is not None and first.pts is not None and first.pts <= time:
            return itertools.chain([first], frames)
    return iter(())


def _by_count(container: Any, stream: Any, wanted: list[int]) -> Iterator[Any]:
    chosen = set(wanted)
    frames = itertools.islice(container.decode(stream), max(wanted, default=-1) + 1)
    return (frame for number, frame in enumerate(frames) if number in chosen)


def scan(opener: Opener) -> Timeline:
    """Reads all packets, and decodes the first frame. Only a file without reliable times is decoded whole."""
    with _opened(opener) as (container, stream):
        packets = [(each.pts, each.is_keyframe, each.is_discard) for each in container.demux(stream) if each.size]
        is_reordered = container.format.name == "avi" and stream.codec_context.has_b_frames
    times = [time for time, _, is_hidden in packets if not is_hidden]
    keys = [time for time, is_key, _ in packets if is_key]
    with _opened(opener) as (container, stream):
        frames = container.decode(stream)
        if (first := next(frames, None)) is None:
            raise DataError("The video has no frame that can be decoded.")
        has_times = not is_reordered and keys and None not in (*times, *keys) and len(set(times)) == len(times)
        codecs.check_size(first.height, first.width)
        turns = round(first.rotation / 90) % 4
        size = (first.width, first.height) if turns % 2 else (first.height, first.width)
        if not (has_times and first.pts in times):
            return _decoded_timeline(opener, itertools.chain([first], frames), size, turns, len(times) // 2)
    times = sorted(time for time in times if time >= first.pts)
    return Timeline((len(times), *size), turns, np.array(times, np.int64), np.array(sorted(keys), np.int64))


def _decoded_timeline(opener: Opener, frames: Iterator[Any], size: tuple[int, int], turns: int, trial: int) -> Timeline:
    """The decoder's own times serve if each leads to its key frame, and a seek to the frame `trial` gives it."""
    times, is_key, expected = [], [], None
    for number, frame in enumerate(frames):
        times.append(frame.pts)
        is_key.append(frame.key_frame)
        expected = np.rot90(frame.to_ndarray(format="rgb24"), turns) if number == trial else expected
    timeline = Timeline((len(times), *size), turns, np.zeros(0, np.int64), np.zeros(0, np.int64))
    if expected is not None and is_key[0] and None not in times and len(set(times)) == len(times):
        timed = timeline._replace(times=np.array(times, np.int64), keys=np.sort(np.array(times, np.int64)[is_key]))
        with contextlib.suppress(DataError):
            is_ordered = np.array_equal(timed.keys.searchsorted(timed.times, "right"), np.cumsum(is_key))
            if is_ordered and np.array_equal(StoredVideo(opener, timed)[trial], expected):
                return timed
    return timeline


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
