"""Buffers, worker processes and the cache: nothing is overwritten, lost or left behind."""

import gc
import itertools
import os
import re
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxinput
from jaxinput import ConfigError, machine, recipes
from jaxinput.loading.devices import placement
from jaxinput.loading.prefetch.sizing import Sizing
from jaxinput.parallel import shared_memory as memory
from tests.loading.numbered import held_at, numbers, widen
from tests.promises import assert_same

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def holdings():
    for _ in range(2):  # JAX lets go of host buffers during one collection, and they die in the next.
        gc.collect()
    process = psutil.Process()
    maps = Path("/proc/self/maps").read_text().count("/dev/shm/")
    return threading.active_count(), len(process.children()), process.num_fds(), maps


@pytest.mark.parametrize("num_workers", [0, 1])
def test_kept_batches_are_never_overwritten(num_workers):
    loader = numbers(steps=[widen], num_workers=num_workers)
    with iter(loader) as iterator:
        kept = {step: batch for step, batch in zip(range(90), iterator, strict=False) if step < 20 or step % 7 == 0}
        shards = [np.asarray(next(iterator)["wide"].addressable_data(0)) for _ in range(20)]
    for step, batch in kept.items():
        assert_same(batch, loader.batch_at(step, local=True))
    for step, shard in enumerate(shards, 90):
        assert (shard == loader.batch_at(step, local=True)["wide"][:1]).all()


def test_dropped_batches_reach_the_cpu_devices_without_a_copy():
    with iter(numbers(steps=[widen])) as iterator:
        next(iterator)
        slots = np.frombuffer(iterator._stream._buffers.memory, np.uint8)
        for batch in itertools.islice(iterator, 50):
            assert 0 <= batch["wide"].addressable_data(0).unsafe_buffer_pointer() - slots.ctypes.data < len(slots)


@linux
def test_a_hundred_iterators_leak_nothing():
    threads, workers = numbers(steps=[widen]), numbers(steps=[widen], num_workers=2)
    jax.block_until_ready(threads.batch_at(0))
    before = holdings()
    for turn in range(100):
        if turn % 50 == 0:
            with iter(workers) as iterator:
                next(iterator)
        elif turn % 5 == 0:
            with iter(workers) as iterator:  # Closed before its workers have started.
                iterator.start_prefetch()
                time.sleep(turn / 1000)
        elif turn % 2:
            with iter(threads) as iterator:
                next(iterator)
        else:
            next(iter(threads))  # Dropped without being closed.
    assert all(now <= then for now, then in zip(holdings(), before, strict=True))
    with pytest.raises(ValueError, match="closed"):
        next(iterator)


def test_closing_from_another_thread_wakes_the_consumer():
    slow, stuck, release = held_at(1)
    iterator = iter(numbers(8, [slow], mode="eval"))
    closer = threading.Thread(target=lambda: stuck.wait(60) and [time.sleep(0.1), iterator.close()])
    closer.start()
    with pytest.raises(ValueError, match="closed"):
        next(iterator)
    release.set()
    closer.join()


def test_too_little_shared_memory_is_found_at_the_start(monkeypatch, caplog):
    monkeypatch.setattr(memory, "shared_space", lambda: 1 << 20)
    message = r"has 1 MiB free, but the workers' batch buffers need \d+ MiB"
    with pytest.raises(ConfigError, match=message):
        next(iter(numbers(steps=[widen], num_workers=1)))
    next(iter(numbers(steps=[widen], num_workers=None)))
    assert re.search(f"threads only.*{message}", caplog.text)


def test_transfers_take_the_private_way_on_tested_releases_only(monkeypatch):
    loader = numbers(steps=[widen])
    expected = loader.batch_at(0)
    with monkeypatch.context() as patch:
        patch.delattr(jax, "device_put")
        assert_same(loader.batch_at(0), expected)
    monkeypatch.setattr(placement, "_TESTED_JAX", set())
    untested = numbers(steps=[widen])
    assert_same(untested.batch_at(0), expected)
    monkeypatch.delattr(jax, "device_put")
    with pytest.raises(AttributeError, match="device_put"):
        untested.batch_at(0)


class Counted:
    """Notes every read in a file, whichever process makes it."""

    def __init__(self, source, log):
        self.source, self.log = source, log

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        with self.log.open("a") as file:
            file.write(f"{index}\n")
        return self.source[index]


def darken_in_place(example):
    example["image"] //= 2
    return example


@pytest.mark.parametrize(
    ("options", "fits"),
    [
        ({"cache": "decoded", "num_workers": 2}, True),
        ({"cache": "encoded"}, True),
        ({"cache": "decoded", "cache_bytes": 500_000}, False),
    ],
)
def test_the_cache_changes_no_batch_and_spares_reads(shapes, tmp_path, options, fits):
    recipe = recipes.EfficientDet(image_size=64).insert(darken_in_place, after="decode")
    common = {"global_batch_size": 8, "num_epochs": 3}
    loader = jaxinput.Loader(Counted(shapes, tmp_path / "reads"), recipe, **common, **options)
    batches = list(loader)
    for actual, expected in zip(batches, jaxinput.Loader(list(shapes), recipe, **common), strict=True):
        assert_same(actual, expected)
    (tmp_path / "reads").write_text("")
    assert_same(loader.batch_at(1), batches[1])
    assert ((tmp_path / "reads").read_text() == "") == fits
    assert os.fstat(loader.builder.cache.file.descriptor).st_blocks * 512 < options.get("cache_bytes", 10**7) + 4096


def test_a_decoded_cache_that_would_change_pixels_is_refused(shapes):
    with pytest.raises(ConfigError, match='cache="encoded"'):
        jaxinput.Loader(shapes, recipes.EfficientDet(scaled_decoding=True), global_batch_size=8, cache="decoded")


def sizing(cores, memory, **settings):
    defaults = dict.fromkeys(("num_workers", "num_threads", "reads_in_flight", "prefetch_bytes"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "usable_cores", lambda: cores)
        patch.setattr(machine, "available_memory", lambda: memory)
        return Sizing.choose(**{"remote": False, "combining": False, **defaults, **settings})


@pytest.mark.parametrize(("cores", "gigabytes"), [(112, 192), (180, 720), (208, 448), (240, 400)])
@pytest.mark.parametrize("rows", [4, 64, 1024])
def test_the_defaults_fill_a_tpu_host(cores, gigabytes, rows):
    chosen = sizing(cores, gigabytes * 10**9, rows=rows, batch_bytes=rows * 4_100_000)
    assert chosen.workers * chosen.threads.computing == cores
    assert chosen.depth >= 2 * cores


@given(st.integers(1, 240), st.integers(0, 5000), st.integers(64, 10**9), st.integers(1, 10**11), st.booleans())
def test_prefetching_stays_within_its_budget(cores, rows, batch_bytes, budget, remote):
    chosen = sizing(cores, 10**11, rows=rows, batch_bytes=batch_bytes, prefetch_bytes=budget, remote=remote)
    assert (chosen.filling + chosen.ready) * batch_bytes <= max(budget, 3 * batch_bytes)
    assert chosen.unit_rows * (chosen.units_per_step - 1) < max(rows, 1) <= chosen.unit_rows * chosen.units_per_step


@pytest.mark.parametrize(
    ("cgroups", "files"),
    [
        (
            "0::/pod/app",
            {
                "pod/cpu.max": "150000 100000",
                "pod/app/cpu.max": "max 100000",
                "pod/app/memory.max": "1000",
                "pod/app/memory.current": "700",
                "pod/app/memory.stat": "anon 600\ninactive_file 100",
            },
        ),
        (
            "2:cpu,cpuacct:/app\n1:memory:/app",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/app/cpu.cfs_quota_us": "200000",
                "cpu,cpuacct/app/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1000",
                "memory/memory.usage_in_bytes": "600",
            },
        ),
    ],
)
def test_container_limits_are_respected(tmp_path, monkeypatch, cgroups, files):
    for name, text in {**files, "own": cgroups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert (machine.usable_cores(), machine.available_memory()) == (2, 400)
    monkeypatch.setenv("JAXINPUT_CORES", "1")
    assert machine.usable_cores() == 1
