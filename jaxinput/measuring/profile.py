"""Where an example's time goes, and which setting would shorten it."""

import collections
import dataclasses
import itertools
import math
import time

import jax

from jaxinput import machine
from jaxinput.loading.loader import Loader
from jaxinput.loading.prefetch.sizing import Sizing
from jaxinput.loading.schema import aligned_bytes
from jaxinput.loading.thread_state import READ, WRITE, ThreadState
from jaxinput.sources.shrinking import shrinking_advice
from jaxinput.transforms.decode import Decode


class _TimedThreadState(ThreadState):
    def __init__(self) -> None:
        super().__init__()
        self.cpu: dict[str, float] = collections.defaultdict(float)
        self.wall: dict[str, float] = collections.defaultdict(float)
        self.restart()

    def restart(self) -> None:
        self.stage, self._cpu, self._wall = READ, time.thread_time(), time.perf_counter()

    def enter(self, stage: str) -> None:
        self.cpu[self.stage] += time.thread_time() - self._cpu
        self.wall[self.stage] += time.perf_counter() - self._wall
        self.restart()
        self.stage = stage


@dataclasses.dataclass(frozen=True)
class Profile:
    """Seconds per example, measured in one thread."""

    cpu: dict[str, float]  # By stage, in order.
    storage_wait: float
    other_waits: dict[str, float]  # Of the transforms that mostly wait, for a lock or a server, say.
    transfer: float  # Placing and finishing, which one thread does for the whole host.
    bottleneck: str
    advice: str

    def cores_for(self, rate: float) -> int:
        """The cores that `rate` examples per second need, if the work scales linearly."""
        return math.ceil(rate * sum(self.cpu.values()))


def profile(loader: Loader, seconds: float) -> Profile:
    """Builds whole steps in this thread for about `seconds`, timing each stage."""
    loader.batch_at(0)  # Compiles what needs it.
    builder, rows, thread = loader.builder, loader.devices.rows, _TimedThreadState()
    memory = aligned_bytes(max(schema.nbytes(len(rows)) for schema in builder.schemas.values()))
    memory[:] = 0
    count, transfer, start = 0, 0.0, time.perf_counter()
    for step in itertools.count() if loader.num_steps is None else range(loader.num_steps):
        step = 0 if loader.recipe.use_fake_data else step
        arrays = builder.schemas[builder.variant(step)].views(memory, len(rows))
        thread.restart()
        error = builder.fill(step, rows, arrays, 0, thread).error
        thread.enter(READ)
        if error:
            raise error
        placing = time.perf_counter()
        jax.block_until_ready(loader.devices.deliver(builder.variant(step), loader.devices.send(arrays)))
        count, transfer = count + len(rows), transfer + time.perf_counter() - placing
        if time.perf_counter() - start >= seconds:
            break
    cpu = {stage: total / count for stage, total in thread.cpu.items()}
    waits = {stage: max(thread.wall[stage] / count - seconds, 0.0) for stage, seconds in cpu.items()}
    wait, total = waits.pop(READ), sum(cpu.values())
    waits = {stage: seconds for stage, seconds in waits.items() if seconds > max(4 * cpu[stage], total / 10)}
    busy = {stage: seconds + waits.get(stage, 0) for stage, seconds in cpu.items()}
    bottleneck, advice = diagnose(loader, busy, wait, transfer / count)
    if bottleneck != "transfer" and "images" in (shapes := builder.schemas[builder.variant(0)].shapes):
        advice += shrinking_advice(loader.source, max(shapes["images"]))
    return Profile(cpu, wait, waits, transfer / count, bottleneck, advice)


def diagnose(loader: Loader, cpu: dict[str, float], wait: float, transfer: float) -> tuple[str, str]:
    """The bottleneck and the way out, from the time that each resource needs per example on this host."""
    sizing, options = Sizing.for_builder(loader.builder, len(loader.rows), loader.options), loader.options
    processes, cores = max(sizing.workers, 1), machine.usable_cores()
    reads, threads = (
        (sizing.threads.readers or sizing.threads.computing) * processes,
        sizing.threads.computing * processes,
    )
    computing = sum(cpu.values()) / min(threads, cores)
    if wait / reads > max(computing, transfer) or (not sizing.threads.readers and wait > max(cpu.values())):
        reads = math.ceil(1.5 * wait / computing) + 1
        return "storage", f'Set reads_in_flight={reads}, or cache="encoded" with locality.'
    if transfer > computing:
        return "transfer", "Use a larger batch." if options.compact else 'Set compact=True, or dtype="bfloat16".'
    spare = f" Only {threads} of {cores} cores are used: leave num_workers and num_threads unset." * (threads < cores)
    stage = max(cpu, key=cpu.__getitem__)
    if stage == READ:
        filling = "The cache is still filling, or too small: see cache_bytes."
        return "storage", (filling if options.cache else 'Set cache="encoded", or run `jaxinput convert`.') + spare
    if stage == WRITE and any(isinstance(step, Decode) and step.scaled for step in loader.builder.transforms):
        return "decoding, which scaled_decoding moves into the write", "Store smaller pictures, or add cores." + spare
    if stage == WRITE:
        return "rendering into the batch", "Use a smaller image size, or add cores." + spare
    if any(isinstance(step, Decode) and step.name == stage for step in loader.builder.transforms):
        advice = 'Set cache="decoded", or scaled_decoding=True if the photographs are far larger than the output.'
        return "decoding", advice + spare
    advice = f"Make it cheaper, or drop it with recipe.remove({stage!r}). Or move it to where the image is small."
    return f"the transform {stage!r}", advice + spare
