"""The pool of threads, and the gate that lets one compute while others wait for storage."""

import _thread
import os
import sys
import threading
from concurrent.futures import CancelledError

import pytest

from jaxinput.loading.thread_state import ThreadState
from jaxinput.parallel import parallel_map
from jaxinput.parallel.readers import Readers
from jaxinput.parallel.threads import ThreadPool
from tests.loading.numbered import column, held_at, numbers


def test_closing_a_pool_cancels_only_the_calls_that_have_not_begun():
    pool, begun, released = ThreadPool(1), threading.Event(), threading.Event()
    failed = pool.submit(int, "x")
    running = pool.submit(lambda: begun.set() or released.wait(30))
    waiting = pool.submit(int)
    assert begun.wait(30) and not running.wait(0)
    pool.close()
    released.set()
    assert running.result() and running.wait(0)
    with pytest.raises(ValueError, match="'x'"):
        failed.result()
    for call in waiting, pool.submit(int):
        with pytest.raises(CancelledError):
            call.result()
    pool.join(None)


def test_a_units_reads_begin_while_another_thread_has_the_gate():
    gate, all_reading = threading.BoundedSemaphore(1), threading.Barrier(4, timeout=30)
    readers, units = Readers(3), ThreadPool(1)

    class Source:
        def announce(self, records):
            return False

        def __getitem__(self, record):
            all_reading.wait()
            return {"x": record}

    source, state = Source(), ThreadState(gate, readers=readers)
    with gate:
        fetching = units.submit(state.fetch, source, [5, 6, 7])
        all_reading.wait()
        assert not fetching.wait(0.05)
    fetching.result()
    assert not gate.acquire(blocking=False)
    assert [state.read(source, record)["x"] for record in (5, 6, 7)] == [5, 6, 7]
    state.leave_gate()
    state.leave_gate()
    assert gate.acquire(blocking=False)
    readers.close()
    units.close()


def test_a_stall_names_the_transform_that_holds_the_gate_and_not_the_threads_behind_it(caplog):
    held, reports, reported = 41, [], threading.Event()

    def slow(example):
        assert example["x"] != held or reported.wait(60)
        return example

    def release(record):
        if f"'slow' on record {held}," in record.getMessage():
            reports.append(record.getMessage())
            if len(reports) == 3:
                reported.set()
        return True

    options = {"mode": "eval", "num_workers": 0, "num_threads": 1, "reads_in_flight": 32, "stall_seconds": 0.1}
    caplog.handler.addFilter(release)
    try:
        assert column(numbers(128, [slow], **options)) == list(range(128))
    finally:
        caplog.handler.removeFilter(release)
    assert "'read'" not in reports[2]


@pytest.mark.skipif(sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER, reason="Linux's policies")
def test_workers_are_scheduled_as_batch_jobs_and_the_program_is_not():
    assert list(parallel_map(os.sched_getscheduler, [0], num_workers=1)) == [os.SCHED_BATCH]
    assert os.sched_getscheduler(0) == os.SCHED_OTHER


def test_a_native_thread_that_closes_an_iterator_does_not_wait_for_it(monkeypatch):
    """The garbage collector can do so in a storage client's thread, for which the iterator is waiting."""
    monkeypatch.setattr("jaxinput.parallel.threads.JOIN_TIMEOUT_SECONDS", 60)
    slow, waiting, delivered = held_at(60)
    batches = iter(numbers(64, [slow], global_batch_size=32, shuffle=False))
    next(batches)
    assert waiting.wait(30)
    _thread.start_new_thread(lambda: (batches.close(), delivered.set()), ())
    assert delivered.wait(20)
