"""Streams, their ends, their saved state, and bad records."""

import itertools
import json
import logging
import sys
import threading
import time
from unittest import mock

import numpy as np
import pytest

import jaxinput
from jaxinput import ConfigError, DataError, recipes, transforms
from jaxinput.measuring import rates
from tests.loading.numbered import Numbers, column, noise, numbers
from tests.parity.replay import one_device
from tests.promises import assert_same, built_by_hosts


@pytest.mark.parametrize("batch_size", [1, 7, 335, 400])
def test_evaluation_gives_each_record_once_in_order(batch_size):
    loader = numbers(335, mode="eval", global_batch_size=batch_size, sharding=one_device())
    assert loader.num_steps == -(-335 // batch_size)
    assert loader.source._records.reads == []
    batches = list(loader)
    padding = -335 % batch_size
    assert column(batches) == [*range(335), *[-1] * padding]
    assert column(batches, "valid") == [True] * 335 + [False] * padding
    assert len(loader.source._records.reads) == 335 + 1  # One more read finds the batch's fields.


def test_training_is_endless_with_new_draws_each_epoch():
    loader = numbers(8)
    first, second = itertools.islice(loader, 2)
    assert loader.num_steps is None
    assert sorted(column([first])) == sorted(column([second])) == list(range(8))
    assert len(np.unique(column([first, second], "noise"))) == 32


@pytest.mark.parametrize(
    ("options", "steps", "examples"),
    [
        ({"num_epochs": 2}, 10, 74),
        ({"max_examples": 11}, 2, 11),
        ({"max_steps": 3, "num_epochs": 9}, 3, 24),
        ({"max_steps": 0}, 0, 0),
        ({"mode": "eval", "max_examples": 11}, 2, 11),
    ],
)
def test_limits_cut_the_same_stream_short(options, steps, examples):
    loader = numbers(**options)
    batches = list(loader)
    whole = column(itertools.islice(numbers(mode=loader.mode), 10))
    assert loader.num_steps == len(batches) == steps
    assert [index for batch in batches for index in column([batch]) if index >= 0] == whole[:examples]
    with pytest.raises(IndexError, match=f"num_steps is {steps}"):
        loader.batch_at(steps)


def test_epochs_are_exact_with_locality():
    drawn = column(numbers(num_epochs=3, locality=4))
    assert sorted(index for index in drawn if index >= 0) == sorted([*range(37)] * 3)


def test_fake_data_repeats_the_first_batch_also_in_evaluation(shapes):
    recipe = recipes.EfficientDet(image_size=32, use_fake_data=True)
    loader = jaxinput.Loader(shapes, recipe, global_batch_size=8, mode="eval")
    assert loader.num_steps is None
    assert column(itertools.islice(loader, 9)) == [*range(8)] * 9
    with iter(loader) as iterator:
        next(iterator)["index"].delete()  # As donating it does.
        assert column([next(iterator)]) == [*range(8)]


def test_resuming_at_step_a_million_reads_no_skipped_record():
    source = Numbers(10**8)
    with iter(numbers(source)) as iterator:
        iterator.set_state({**iterator.get_state(), "step": 10**6})
        batch = next(iterator)
    other = numbers(10**8)
    assert_same(batch, other.batch_at(10**6))
    assert set(source.reads) <= set(column(other.batch_at(10**6 + ahead) for ahead in range(10)))


def test_state_can_be_restored_in_mid_run_and_after_the_end():
    with iter(numbers(mode="eval")) as iterator:
        next(iterator)
        state = iterator.get_state()
        next(iterator)
        for _ in range(2):
            iterator.set_state(state)
            assert column(iterator)[:29] == list(range(8, 37))


def test_a_version_1_state_continues_its_stream():
    state = '{"version": 1, "step": 12345, "fingerprint": {"data": "", "records": 37, "mode": "train", '
    state += '"global_batch_size": 8, "seed": 0, "recipe": "PlainList", '
    state += '"step noise": {"kind": "Apply", "after": null, "name": "noise"}}}'
    with iter(numbers()) as iterator:
        iterator.set_state(json.loads(state))
        batch = next(iterator)
    assert column([batch]) == [1, 19, 13, 29, 12, 35, 20, 36]
    assert float(batch["noise"][3, 1]) == 0.7188906669616699


def state_of(source, recipe, **options):
    return iter(jaxinput.Loader(source, recipe, **{"global_batch_size": 8, **options})).get_state()


def test_the_state_ignores_how_batches_are_delivered(shapes):
    options = {"sharding": one_device(), "num_workers": 3, "cache": "encoded", "compact": True, "num_epochs": 2}
    other = recipes.EfficientDet(layout="HWCN", space_to_depth=2, transpose_labels=True)
    assert state_of(shapes, other, **options, on_error="skip") == state_of(shapes, recipes.EfficientDet())


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        (recipes.EfficientDet(image_size=640), {}, "image_size was 640 and is now the default"),
        (recipes.EfficientDet(), {"seed": 3}, "seed was 3 and is now 0"),
        (recipes.EfficientDet(), {"locality": 2}, "locality was 2"),
        (recipes.EfficientDet(), {"global_batch_size": 16}, "global_batch_size was 16 and is now 8"),
        (recipes.EfficientDet().insert(noise), {}, "step noise was"),
        (recipes.EfficientDet().remove("flip"), {}, "step flip was 'removed'"),
        (recipes.EfficientDet().replace("flip", transforms.RandomFlip(probability=0.3)), {}, "'probability': 0.3"),
        (
            recipes.EfficientDet().remove("flip").insert(transforms.RandomFlip(), after="resize", modes="train"),
            {},
            "order of steps",
        ),
        (recipes.RetinaNet(), {}, "recipe was 'RetinaNet'"),
    ],
)
def test_another_streams_state_is_refused_with_what_differs(shapes, recipe, options, message):
    state = {**state_of(shapes, recipe, **options), "step": 5}
    iterator = iter(jaxinput.Loader(shapes, recipes.EfficientDet(), global_batch_size=8))
    with pytest.raises(ConfigError, match=message):
        iterator.set_state(state)
    iterator.set_state(state, strict=False)
    assert iterator.step == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 3}, "version 3"), ({"step": -1}, "damaged"), ({"step": "7"}, "damaged"), ({"fingerprint": 1}, "dam")],
)
def test_a_damaged_state_is_refused(change, message):
    iterator = iter(numbers())
    with pytest.raises(ConfigError, match=message):
        iterator.set_state({**iterator.get_state(), **change}, strict=False)


def test_a_bad_record_fails_the_iterator_at_its_step():
    iterator = iter(numbers(Numbers(37, bad=[20]), mode="eval"))
    assert column(itertools.islice(iterator, 2)) == list(range(16))
    for _ in range(2):
        with pytest.raises(DataError, match="record 20: It is junk"):
            next(iterator)
        assert iterator.get_state()["step"] == 2


def test_skipping_substitutes_in_training_and_changes_no_other_row(caplog):
    loader = numbers(Numbers(8, bad=[0]), on_error="skip", max_steps=60)
    with iter(loader) as iterator:
        batches = list(iterator)
    drawn, planned = np.array(column(batches)), np.array(column(numbers(8, max_steps=60)))
    assert (drawn[planned != 0] == planned[planned != 0]).all()
    assert set(drawn[planned == 0]) == set(range(1, 8))
    assert iterator.counters["records_skipped"] >= 60
    assert caplog.messages == ["Skipped record 0: It is junk."]
    assert_same(built_by_hosts(loader, 7, 4), batches[7])


def test_skipping_marks_the_row_in_evaluation():
    batches = list(numbers(Numbers(8, bad=[0, 5]), on_error="skip", mode="eval"))
    assert column(batches) == [-1, 1, 2, 3, 4, -1, 6, 7]
    assert column(batches, "valid") == [index >= 0 for index in column(batches)]


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_bucket_with_no_good_record_is_skipped_too(mode):
    class Pictures(list):
        image_sizes = ((8, 8),) * 7 + ((512, 512),)

    source = Pictures([{"image": np.zeros((8, 8, 3), np.uint8), "label": 1}] * 7 + [{"image": b"junk", "label": 1}])
    options = {"global_batch_size": 8, "mode": mode, "on_error": "skip", "max_steps": 8}
    batches = list(jaxinput.Loader(source, recipes.Classification(image_size=None), **options))
    assert len({batch["images"].shape for batch in batches}) == 2
    assert set(column(batches)) == {*range(7), *([-1] if mode == "eval" else [])}


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_skipping_stops_when_half_the_data_is_bad(mode):
    with pytest.raises(DataError, match="too many to skip"):
        list(numbers(Numbers(1000, bad=range(0, 1000, 2)), on_error="skip", mode=mode, max_steps=100))


@pytest.mark.parametrize("error", [jaxinput.StorageError("Timed out."), ZeroDivisionError(), StopIteration()])
def test_only_bad_data_is_skipped(error):
    def step(example):
        if example["x"] == 9:
            raise error
        return example

    with pytest.raises(RuntimeError if isinstance(error, StopIteration) else type(error)) as caught:
        list(numbers(steps=[step], on_error="skip", mode="eval"))
    if not isinstance(error, OSError):
        assert caught.value.__notes__ == ["Raised in jaxinput stage 'step', on record 9."]


def test_a_step_that_exits_is_an_error():
    with pytest.raises(RuntimeError, match="SystemExit"):
        list(numbers(steps=[lambda example: sys.exit() if example["x"] == 9 else example], mode="eval"))


def test_reads_overlap_far_beyond_the_computing_threads():
    meeting = threading.Barrier(16, timeout=60)

    class Remote(Numbers):
        remote = True

        def __getitem__(self, index):
            if 2 <= index < 34 and index % 2 == 0:
                meeting.wait()
            return super().__getitem__(index)

    assert column(numbers(Remote(64), mode="eval", num_threads=1)) == list(range(64))


def test_a_stall_is_logged_with_its_stage_and_record(caplog):
    reported = threading.Event()

    class Release(logging.Handler):
        def emit(self, record):
            if "record 9" in record.getMessage():
                reported.set()

    def slow(example):
        assert example["x"] != 9 or reported.wait(60)
        return example

    logging.getLogger("jaxinput").addHandler(handler := Release())
    try:
        assert column(numbers(16, [slow], mode="eval", stall_seconds=0.05)) == list(range(16))
    finally:
        logging.getLogger("jaxinput").removeHandler(handler)
    assert any("host 0" in line and "step 1" in line and "'slow' on record 9" in line for line in caplog.messages)


def test_events_mark_runs_epochs_and_evaluations(caplog):
    with caplog.at_level(logging.INFO, "jaxinput.events"):
        list(numbers(12, num_epochs=2, seed=5))
        list(numbers(12, mode="eval", seed=5))
    assert [(each.event, each.fields["step"], each.fields["examples"]) for each in caplog.records] == [
        ("run_start", 0, 0),
        ("epoch_start", 0, 0),
        ("epoch_stop", 2, 12),
        ("epoch_start", 1, 12),
        ("epoch_stop", 3, 24),
        ("run_stop", 3, 24),
        ("eval_start", 0, 0),
        ("eval_stop", 2, 12),
    ]
    assert all((each.fields["seed"], each.fields["global_batch_size"]) == (5, 8) for each in caplog.records)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_batch_size": 12}, "8 shards.*global_batch_size=16"),
        ({"global_batch_size": 0}, "global_batch_size=0"),
        ({"mode": "test"}, "'train', 'eval', 'predict'"),
        ({"locality": 3}, "does not divide"),
        ({"sharding": "data"}, "NamedSharding"),
    ],
)
def test_impossible_settings_are_refused_when_the_loader_is_made(options, message):
    with pytest.raises(ConfigError, match=message):
        numbers(**options)


def test_a_rate_counts_no_batch_that_was_built_before_it_was_asked_for(monkeypatch):
    source = Numbers(10**6)
    with iter(numbers(source, steps=(), num_threads=1)) as batches:
        rates.loader_rate(batches, 0)
        while len(source.reads) < 8 * (batches.step + 3):  # It runs ahead.
            time.sleep(0.01)
        begun, steps = len(source.reads) // 8, []
        monkeypatch.setattr(rates, "time", mock.Mock(perf_counter=lambda: steps.append(batches.step) or len(steps)))
        rates.loader_rate(batches, 0)
    assert steps[0] >= begun - 1
