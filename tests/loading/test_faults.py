"""Careless transforms, interrupts, forks, and settings that cannot work: none hangs, leaks or changes a batch."""

import errno
import itertools
import logging
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import random as imported_random

import numba
import numpy as np
import pytest

import jaxinput
from jaxinput import ConfigError, DataError, machine, recipes
from jaxinput.loading import cache, iterator
from jaxinput.loading.prefetch import stream
from jaxinput.ops import jit
from jaxinput.parallel import shared_memory
from tests.loading.numbered import Numbers, column, noise, numbers
from tests.promises import assert_same


class Reseeded:
    """Stands for an albumentations `Compose`."""

    def draw(self, seed):
        self.rng = np.random.default_rng(seed)
        time.sleep(0.001)
        return self.rng.random()


SHARED = Reseeded()


def through_a_global(example, rng):
    return {**example, "drawn": SHARED.draw(rng.integers(2**32))}


def through_a_closure(shared):
    return lambda example, rng: {**example, "drawn": shared.draw(rng.integers(2**32))}


def through_numpys_generator(example, rng):
    np.random.seed(rng.integers(2**32))
    time.sleep(0.001)
    return {**example, "drawn": np.random.rand()}


@pytest.mark.parametrize("transform", [through_a_global, through_a_closure(Reseeded()), through_numpys_generator])
def test_threads_take_turns_in_a_transform_that_keeps_state(transform):
    alone, together = (numbers(64, [transform], num_threads=count, mode="eval") for count in (1, 8))
    assert column(together, "drawn") == column(alone, "drawn")


def test_threads_run_a_pure_transform_side_by_side():
    meeting, table = threading.Barrier(2, timeout=60), {"offset": np.arange(3)}

    def pure(example):
        if example["x"] in (9, 17):
            meeting.wait()
        return {"x": example["x"] + table["offset"][0]}

    assert column(numbers(24, [pure], num_threads=4, mode="eval")) == list(range(24))


def test_another_threads_draws_are_not_blamed_on_a_transform():
    def pure(example):
        other = threading.Thread(target=lambda: (np.random.rand(), random.random()))
        other.start()
        other.join()
        return example

    functions = np.random.rand, random.random
    assert column([numbers(8, [pure], mode="eval").batch_at(0)]) == list(range(8))
    assert functions == (np.random.rand, random.random) and "Recorded" not in repr(functions)


@pytest.mark.parametrize("draw", [lambda: np.random.rand(), lambda: random.random(), lambda: imported_random()])
def test_even_a_draw_that_seldom_matters_is_refused(draw):
    with pytest.raises(ConfigError, match="random by itself"):
        numbers(steps=[lambda example: {"x": example["x"] + (draw() < 1e-9)}]).batch_at(0)


@pytest.mark.parametrize("draw", [lambda: np.random.rand(), lambda: np.random.default_rng().random()])
def test_a_source_that_draws_is_warned_of(draw, caplog):
    class Drawing(Numbers):
        def __getitem__(self, index):
            return {"x": np.random.default_rng(index).random() + (draw() if self.size > 8 else 0)}

    numbers(Drawing(8)).batch_at(0)
    assert not caplog.messages
    numbers(Drawing(9)).batch_at(0)
    assert "The source calls numpy.random." in caplog.text


@pytest.mark.parametrize("held", [0, 1, 9])
def test_a_stall_in_the_first_seconds_is_reported_with_default_workers(held, monkeypatch):
    """Record 0 sets the batch's fields, and the workers are compared on the first rows of a step."""
    monkeypatch.setattr(stream, "_WORKER_DELAY_SECONDS", 0)
    reported = threading.Event()

    class Release(logging.Handler):
        def emit(self, record):
            if f"'slow' on record {held}," in record.getMessage():
                reported.set()

    def slow(example):
        assert example["x"] != held or reported.wait(60)
        return example

    logging.getLogger("jaxinput").addHandler(handler := Release())
    try:
        assert column(numbers(16, [slow], mode="eval", stall_seconds=0.05, num_workers=None)) == list(range(16))
    finally:
        logging.getLogger("jaxinput").removeHandler(handler)


def own_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("jaxinput")]


def test_extreme_settings_work():
    before = own_threads()
    with iter(numbers(global_batch_size=512, max_steps=sys.maxsize, stall_seconds=1e12)) as batches:
        assert next(batches)["index"].shape == (512,)
    assert set(own_threads()) <= set(before)


def test_a_locate_that_raises_hides_no_error():
    class Lost(Numbers):
        def locate(self, index):
            raise KeyError(index)

    with pytest.raises(ZeroDivisionError) as caught:
        list(numbers(Lost(16), [lambda example: {"x": 1 // (9 - int(example["x"]))}], mode="eval"))
    assert "record 9 (its locate raised KeyError(9))" in caught.value.__notes__[0]


@pytest.mark.parametrize("method", ["_open", "_begin", "_prefetch"])
def test_a_fault_in_the_streams_own_thread_reaches_the_consumer(method, monkeypatch):
    before = own_threads()
    monkeypatch.setattr(stream.Stream, method, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        next(iter(numbers()))
    assert set(own_threads()) <= set(before)


def test_an_interrupt_at_any_line_of_next_loses_no_batch_and_leaks_no_thread():
    loader, before, files = numbers(max_steps=1), own_threads(), {iterator.__file__, stream.__file__}
    expected = loader.batch_at(0)
    for line in itertools.count():
        lines = itertools.count()

        def interrupt(frame, event, argument, line=line, lines=lines):
            if frame.f_code.co_filename not in files:
                return None
            # Python handles a signal only after a call or a jump back, and this line has neither.
            last = frame.f_code.co_name == "__next__" and frame.f_lineno == max(
                n or 0 for *_, n in frame.f_code.co_lines()
            )
            if event == "line" and not last and next(lines) == line:
                raise KeyboardInterrupt
            return interrupt

        with iter(loader) as batches:
            sys.settrace(interrupt)
            try:
                next(batches)
                break
            except KeyboardInterrupt:
                assert batches.step == 0
                if batches._lock.locked():  # Tracing can also come between a block's end and its release.
                    batches._lock.release()
                assert_same(next(batches), expected)
            finally:
                sys.settrace(None)
    assert line > 50
    assert set(own_threads()) <= set(before)


@pytest.mark.parametrize("closed", [False, True])
def test_a_second_interrupt_during_the_clean_up_loses_no_batch(closed, monkeypatch):
    loader, close = numbers(), stream.Stream.close

    def interrupted(self, *_):
        if closed and isinstance(self, stream.Stream):
            close(self)
        raise KeyboardInterrupt

    with iter(loader) as batches:
        next(batches)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(type(loader.devices), "deliver", interrupted)
            patch.setattr(stream.Stream, "close", interrupted)
            next(batches)
        assert_same(next(batches), loader.batch_at(1))


@pytest.mark.parametrize("start", range(4))
def test_a_field_that_only_some_records_have_gives_one_result_from_any_start(start):
    source = [{"x": x, "label": 1} if x != 16 else {"x": x} for x in range(32)]
    options = {"global_batch_size": 8, "mode": "eval", "on_error": "skip"}
    plain = iter(jaxinput.Loader(source, [], **options))
    kept = iter(jaxinput.Loader(source, recipes.base.PlainList(keep=("label",)), **options))
    for each in plain, kept:
        each.set_state({**each.get_state(), "step": start})
    assert column(kept) == [x if x != 16 else -1 for x in range(8 * start, 32)]
    if start <= 2:
        with pytest.raises(DataError, match="'label'"):
            list(plain)
    assert plain.step == max(start, 2)


def test_two_threads_get_each_row_once():
    with iter(numbers(4000, mode="eval")) as batches, ThreadPoolExecutor(2) as pool:
        taken = [pool.submit(lambda: [batch["index"] for batch in batches]) for _ in range(2)]
        assert sorted(np.concatenate([rows for each in taken for rows in each.result()])) == list(range(4000))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error_and_cannot_close_the_parents_stream():
    loader = numbers(steps=[noise])
    with iter(loader) as batches:
        next(batches)
        if not (child := os.fork()):
            try:
                next(batches)
            except RuntimeError as error:
                batches.close()
                os._exit(3 if "forked" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        assert_same(next(batches), loader.batch_at(1))


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"image_size": 14000}, {}, "3 x 16 rows would take at least"),
        ({}, {"global_batch_size": 2**20}, "1,048,576 rows would take at least"),
        ({"max_instances_per_image": 10**9}, {}, "max_instances_per_image"),
        ({}, {"num_threads": 10**6}, "num_threads=1000000"),
        ({}, {"num_workers": 10**6}, "num_workers=1000000"),
        ({}, {"num_workers": 1000, "num_threads": 1000}, "more than this machine"),
    ],
)
def test_what_cannot_fit_is_refused(shapes, monkeypatch, settings, options, message):
    monkeypatch.setattr(machine, "total_memory", lambda: 24 << 30)
    with pytest.raises(ConfigError, match=message):
        recipe = recipes.EfficientDet(**{"image_size": 128, **settings})
        next(iter(jaxinput.Loader(shapes, recipe, **{"global_batch_size": 16, **options})))


def test_a_cache_takes_only_what_its_data_needs_and_leaves_room_for_workers():
    free = shared_memory.shared_space()
    loaders = [numbers(cache="encoded") for _ in range(8)]
    for loader in loaders:
        loader.batch_at(0)
    assert sum(os.fstat(each.builder.cache.file.descriptor).st_blocks * 512 for each in loaders) < 1 << 20
    assert shared_memory.shared_space() > free // 2


def test_the_caches_of_a_machine_share_half_of_its_memory(monkeypatch):
    memory, caches = 64 << 20, []

    def used():
        return sum(os.fstat(each.file.descriptor).st_blocks * 512 for each in caches)

    monkeypatch.setattr(cache, "_CHECK_BYTES", 1 << 18)
    monkeypatch.setattr(cache, "shared_usage", lambda: shared_memory.Usage(memory, memory - used(), used()))
    monkeypatch.setattr(machine, "available_memory", lambda: memory - used())
    source = [{"x": np.zeros(1 << 18, np.uint8)}] * 256
    caches += [numbers(source, cache="encoded").builder.cache for _ in range(8)]
    for index, each in itertools.product(range(256), caches):
        each[index]
    assert 0.45 < used() / memory < 0.55


def plus_one(x):
    return x + 1


def test_a_damaged_or_unwritable_kernel_cache_costs_only_a_compilation(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "_kernels", [])
    assert jit.kernel(plus_one)(1) == 2
    for pattern in ("*.nbi", "*.nbc"):
        (file,) = tmp_path.rglob(pattern)
        file.write_bytes(file.read_bytes()[:20])
        assert jit.kernel(plus_one)(1) == 2
        repaired = jit.kernel(plus_one)
        assert repaired(1) == 2 and repaired.stats.cache_hits

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    jit._warn_of_no_cache.cache_clear()
    assert jit.kernel(plus_one)(1.5) == 2.5
    assert "NUMBA_CACHE_DIR" in caplog.text
