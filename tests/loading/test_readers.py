"""Reads in flight, in the event loop and in threads."""

import asyncio
import random
import threading
import time
from concurrent.futures import CancelledError

import pytest

from jaxinput.parallel.readers import Readers, Request


@pytest.fixture
def readers():
    made = Readers(3)
    yield made
    made.close()
    made.join()
    assert not [thread for thread in threading.enumerate() if thread.name == "jaxinput-event-loop"]


@pytest.mark.parametrize("seed", range(5))
def test_each_request_gets_its_own_bytes_however_its_first_attempt_ends(readers, seed):
    draws, in_flight, most = random.Random(seed), set(), []
    ways = draws.choices(["arrives", "fails", "cannot begin", "is cancelled", "has none"], [6, 1, 1, 1, 1], k=100)
    delays = [draws.random() / 500 for _ in ways]

    def request(number):
        async def wait():
            in_flight.add(number)
            most.append(len(in_flight))
            await asyncio.sleep(delays[number])
            in_flight.remove(number)
            if ways[number] != "arrives":
                raise ConnectionError if ways[number] == "fails" else asyncio.CancelledError
            return b"%d" % number

        def attempt():
            if ways[number] == "cannot begin":
                raise ValueError
            return wait()

        def read(*error):
            in_flight.add(number)
            most.append(len(in_flight))
            time.sleep(delays[number])
            in_flight.remove(number)
            return b"%d after %b" % (number, type(*error or [None]).__name__.encode())

        return Request(read, None if ways[number] == "has none" else attempt)

    calls = [
        call for first in range(0, 100, 10) for call in readers.start(list(map(request, range(first, first + 10))))
    ]
    assert all(call.wait(30) for call in calls)
    errors = {"fails": "ConnectionError", "cannot begin": "ValueError", "is cancelled": "CancelledError"}
    assert [bytes(call.result()).decode() for call in calls] == [
        str(number) if way == "arrives" else f"{number} after {errors.get(way, 'NoneType')}"
        for number, way in enumerate(ways)
    ]
    assert max(most) == 3


def test_closing_cancels_the_reads_that_have_not_begun_and_lets_the_others_end(readers):
    begun, released = threading.Semaphore(0), threading.Event()

    async def attempt():
        begun.release()
        while not released.is_set():
            await asyncio.sleep(0.001)
        return b"late"

    calls = readers.start([Request(bytes, attempt)] * 5)
    assert all(begun.acquire(timeout=30) for _ in range(3))
    readers.close()
    for call in calls[3:] + readers.start([Request(bytes, attempt), Request(bytes)]):
        assert call.wait(30)
        with pytest.raises(CancelledError):
            call.result()
    assert not any(call.wait(0) for call in calls[:3])
    released.set()
    readers.join()
    assert [call.wait(0) and call.result() for call in calls[:3]] == [b"late"] * 3


def test_a_retry_that_gets_no_thread_fails_and_does_not_hang(readers, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    assert readers.start([Request(bytes, lambda: asyncio.sleep(0, b"first"))])[0].result() == b"first"
    monkeypatch.setattr(threading.Thread, "start", refuse)
    for call in readers.start([Request(bytes, refuse)] * 5):
        assert call.wait(30)
        with pytest.raises(RuntimeError, match="new thread"):
            call.result()
