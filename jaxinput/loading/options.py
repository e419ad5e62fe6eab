"""A loader's settings, checked once."""

import dataclasses
from typing import Literal

from jaxinput.errors import ConfigError
from jaxinput.recipes.base import Mode
from jaxinput.settings import Count, Natural, Positive, Settings, Threshold

_LARGEST_BATCH = 2**20


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoaderOptions(Settings):
    """`Loader` documents them."""

    global_batch_size: Count
    mode: Mode
    seed: Natural
    on_error: Literal["raise", "skip"]
    num_epochs: Count | None
    max_examples: Count | None
    max_steps: Natural | None
    locality: Count | None
    repeat_factor_threshold: Threshold | None
    compact: bool
    cache: Literal["decoded", "encoded"] | None
    cache_bytes: Count | None
    num_workers: Natural | None
    num_threads: Count | None
    reads_in_flight: Natural | None
    prefetch_bytes: Count | None
    stall_seconds: Positive

    def validate(self) -> None:
        if self.global_batch_size > _LARGEST_BATCH:
            raise ConfigError(f"global_batch_size={self.global_batch_size} is past the limit of {_LARGEST_BATCH:,}.")
        if self.mode == "train" and self.global_batch_size % (self.locality or 1):
            raise ConfigError(
                f"locality={self.locality} does not divide global_batch_size={self.global_batch_size}. Choose a "
                "divisor, such as the largest number of hosts that the run may have."
            )
        if self.cache_bytes and not self.cache:
            raise ConfigError('cache_bytes needs cache="decoded" or cache="encoded".')
