"""A loader's settings, checked once. `Loader` documents them."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from jaxinput.errors import ConfigError
from jaxinput.recipes.base import Mode
from jaxinput.settings import Count, Natural, Positive, Settings, Size, Threshold, convert, height_width

_MAX_BATCH_SIZE = 2**20
_MAX_CANVAS_SIZES = 256
Canvas = tuple[int, int]
#: In order of step: each first step, with the sizes that are drawn from until the next.
CanvasSchedule = tuple[tuple[int, tuple[Canvas, ...]], ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BuilderOptions(Settings):
    """What decides the rows."""

    global_batch_size: Count
    mode: Mode = "train"
    seed: Natural = 0
    on_error: Literal["raise", "skip"] = "raise"
    shuffle: bool | None = None
    num_epochs: Count | None = None
    max_examples: Count | None = None
    max_steps: Natural | None = None
    drop_remainder: bool = False
    locality: Count | None = None
    repeat_factor_threshold: Threshold | None = None
    repeated_augmentation: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 1
    canvas_sizes: Any = None
    microbatches: Count | None = None
    compact: bool = False
    cache: Literal["decoded", "encoded"] | None = None
    cache_bytes: Count | None = None

    def validate(self) -> None:
        size, microbatches = self.global_batch_size, self.microbatches or 1
        if size % microbatches:
            raise ConfigError(f"microbatches={microbatches} does not divide global_batch_size={size}.")
        if self.mode == "train" and size // microbatches % (self.locality or 1):
            whole = f"global_batch_size={size}" if microbatches == 1 else f"a microbatch of {size // microbatches}"
            raise ConfigError(
                f"locality={self.locality} does not divide {whole}. Choose a divisor, such as the largest number of "
                "hosts that the run may have."
            )
        if self.shuffle and self.mode != "train":
            raise ConfigError(f"In {self.mode} mode records come in source order. Leave shuffle out.")
        if self.shuffle is False and self.mode == "train" and (self.locality or 1) > 1:
            raise ConfigError("With shuffle=False records come in source order, which locality would change.")
        if self.cache_bytes and not self.cache:
            raise ConfigError('cache_bytes needs cache="decoded" or cache="encoded".')
        _canvas_schedule(self.canvas_sizes)

    @property
    def canvas_schedule(self) -> CanvasSchedule:
        """Empty where every step has the recipe's own size, as always outside training."""
        return _canvas_schedule(self.canvas_sizes) if self.mode == "train" else ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoaderOptions(BuilderOptions):
    """Also how the rows are built ahead and delivered."""

    as_numpy: bool = False
    keep_position: bool = False
    num_workers: Annotated[int, msgspec.Meta(ge=0, le=2048)] | None = None
    num_threads: Annotated[int, msgspec.Meta(ge=1, le=2048)] | None = None
    reads_in_flight: Annotated[int, msgspec.Meta(ge=0, le=65536)] | None = None
    prefetch_bytes: Count | None = None
    stall_seconds: Positive = 30.0

    def validate(self) -> None:
        if self.global_batch_size > _MAX_BATCH_SIZE:
            raise ConfigError(f"global_batch_size={self.global_batch_size} is past the limit of {_MAX_BATCH_SIZE:,}.")
        if self.as_numpy and self.compact:
            raise ConfigError("compact=True needs the global batch on the devices, so it cannot go with as_numpy=True.")
        super().validate()


def _canvas_schedule(value: Any) -> CanvasSchedule:
    if value is None:
        return ()
    if not isinstance(value, Mapping):
        if not isinstance(value, list | tuple | range):
            raise ConfigError(
                f"canvas_sizes={value!r} is not valid. Give a list of sizes, or a dict from steps to sizes."
            )
        phases = {0: list(value)}
    else:
        phases = {_first_step(step): _phase(step, sizes) for step, sizes in value.items()}
    if 0 not in phases or not all(phases.values()):
        raise ConfigError(f"canvas_sizes={value!r} leaves steps without a size. Give at least one from step 0 on.")
    if sum(map(len, phases.values())) > _MAX_CANVAS_SIZES:
        raise ConfigError(f"canvas_sizes has more than {_MAX_CANVAS_SIZES} sizes, and each is compiled on its own.")
    return tuple(
        (step, tuple(height_width(convert(size, Size, "canvas_sizes")) for size in sizes))
        for step, sizes in sorted(phases.items())
    )


def _first_step(step: Any) -> int:
    step = int(step) if isinstance(step, str) and step.isdecimal() else step  # JSON has only strings for keys.
    return convert(step, Natural, "canvas_sizes: step")


def _phase(step: Any, sizes: Any) -> list[Any]:
    if not isinstance(sizes, list | tuple | range):
        return [sizes]
    if len(sizes) == 2 and not any(isinstance(size, list | tuple | str) for size in sizes):
        first, second = sizes
        raise ConfigError(
            f"canvas_sizes has {list(sizes)} for step {step}, which may mean one size or two. Write "
            f"[[{first}, {second}]] for one, or [[{first}, {first}], [{second}, {second}]] for two."
        )
    return list(sizes)
