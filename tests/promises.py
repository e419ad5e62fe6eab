"""The checks that every recipe and every sampling method must pass."""

import json

import jax
import numpy as np

from jaxinput.loading.thread_state import ThreadState


def to_numpy(batch):
    return {key: np.asarray(value) for key, value in batch.items()}


def assert_same(actual, expected):
    """Two batches are equal to the bit."""
    assert actual.keys() == expected.keys()
    for key in expected:
        a, b = np.asarray(actual[key]), np.asarray(expected[key])
        assert (a.shape, a.dtype) == (b.shape, b.dtype), key
        assert a.tobytes() == b.tobytes(), key


def fits(batch, spec):
    return batch.keys() == spec.keys() and all(
        (value.shape, value.dtype) == (spec[key].shape, spec[key].dtype)
        and value.sharding.is_equivalent_to(spec[key].sharding, value.ndim)
        for key, value in batch.items()
    )


def built_by_hosts(loader, step, hosts):
    """The host buffers of a step, put together from `hosts` that each build every `hosts`-th row."""
    builder, size = loader.builder, loader.global_batch_size
    builder.learn(step, loader.rows)
    schema = builder.schemas[builder.variant(step)]
    whole = schema.views(np.zeros(schema.nbytes(size), np.uint8), size)
    for host in reversed(range(hosts)):
        rows = np.arange(host, size, hosts)
        part = schema.views(np.full(schema.nbytes(len(rows)), 0xAB + host, np.uint8), len(rows))
        assert builder.fill(step, rows, part, 0, ThreadState()).error is None
        for key in whole:
            whole[key][rows] = part[key]
    return whole


def check_promises(make_loader, *, steps=3, workers=False):
    """`make_loader(**options)` gives batches that equal their spec and are finite, and that are the same for any
    split over hosts, for any number of threads (and of `workers`, which takes seconds) and after a resume."""
    loader = make_loader(num_workers=0, num_threads=1)
    with iter(loader) as iterator:
        batches = [next(iterator)]
        state = json.loads(json.dumps(iterator.get_state()))
        batches += [next(iterator) for _ in range(steps - 1)]
    for batch in batches:
        assert any(fits(batch, spec) for spec in loader.element_specs)
        assert all(np.isfinite(np.asarray(value, np.float32)).all() for value in jax.tree.leaves(batch))
    other = make_loader(num_workers=2 if workers else 0, num_threads=3)
    with iter(other) as iterator:
        iterator.set_state(state)
        for batch in batches[1:]:
            assert_same(next(iterator), batch)
    assert_same(other.batch_at(steps - 1, local=True), batches[-1])
    assert_same(built_by_hosts(other, steps - 1, 3), built_by_hosts(loader, steps - 1, 1))
    return batches
