"""`bench`: a loader's speed beside that of decoding alone, and where its time goes."""

import dataclasses
import statistics

import tqdm

from jaxinput import machine
from jaxinput.errors import ConfigError
from jaxinput.loading.loader import Loader
from jaxinput.measuring import rates
from jaxinput.measuring.profile import Profile, profile
from jaxinput.settings import Count, Positive, convert


@dataclasses.dataclass(frozen=True, repr=False)
class Benchmark:
    """Print it for the report.

    Attributes:
        rate, floor: Examples per second of the loader, and of reading and decoding alone.
        profile: Seconds per example by stage in `cpu`, with the `bottleneck` and the `advice` for it.
    """

    title: str
    rate: float
    floor: float
    cores: int
    profile: Profile
    target: float

    def __repr__(self) -> str:
        measured, total = self.profile, sum(self.profile.cpu.values())
        scaled = f", scaled up from {rates.MAX_FLOOR_THREADS} threads" * (self.cores > rates.MAX_FLOOR_THREADS)
        waits = {"waiting for storage": measured.storage_wait, "transfer": measured.transfer}
        waits |= {f"waiting in {stage}": seconds for stage, seconds in measured.other_waits.items()}
        lines = [
            self.title,
            f"  jaxinput      {self.rate:9,.0f} images/s, {self.rate / self.floor:.2f} of the floor",
            f"  decode floor  {self.floor:9,.0f} images/s (read, parse and decode only{scaled})",
            "\nMilliseconds per image, in one thread:",
            *(f"  {stage:<20}{seconds * 1e3:8.3f} {seconds / total:5.0%}" for stage, seconds in measured.cpu.items()),
            *(f"  {stage:<20}{seconds * 1e3:8.3f}" for stage, seconds in waits.items()),
            f"\nBottleneck: {measured.bottleneck}. {measured.advice}",
            f"{self.target:,.0f} images/s would need about {measured.cores_for(self.target)} cores like these.",
        ]
        return "\n".join(lines)


def bench(loader: Loader, *, seconds: float = 3.0, rounds: int = 3, target: float = 1000.0) -> Benchmark:
    """Times a loader, your own transforms included, and names its bottleneck. Run it on an otherwise idle machine.

    Args:
        seconds: The length of each timing.
        rounds: How many timings to take the median of.
        target: The report says how many cores this many examples per second need.
    """
    if not isinstance(loader, Loader):
        raise ConfigError(f"bench takes a jaxinput.Loader, not {type(loader).__name__}.")
    if loader.devices.several_hosts:
        raise ConfigError(
            "bench stops by the clock, which hosts do not share. Give it a loader on one host's devices and with one "
            "host's share of the batch."
        )
    seconds, target = convert(seconds, Positive, "seconds"), convert(target, Positive, "target")
    floors, speeds = [], []
    for _ in tqdm.trange(convert(rounds, Count, "rounds"), desc="Timing", unit="round", disable=None, leave=False):
        with iter(loader) as batches:
            speeds.append(rates.loader_rate(batches, seconds))
        floors.append(rates.floor_rate(loader.source, seconds))
    cores, name = machine.usable_cores(), type(loader.recipe).__name__
    title = f"{name}, {loader.mode}, batch {loader.global_batch_size}, {cores} cores, median of {rounds}"
    return Benchmark(
        title, statistics.median(speeds), statistics.median(floors), cores, profile(loader, seconds), target
    )
