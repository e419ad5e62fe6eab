"""`ImageText` and `MultiView`."""

import inspect
import types
from unittest import mock

import numpy as np
import pytest

import jaxinput
from jaxinput import ConfigError, DataError, Loader, counters, recipes
from jaxinput import transforms as t
from jaxinput.ops import jpeg

IMAGE = np.zeros((20, 30, 3), np.uint8)


def tokens(text, tokenize="bytes", **settings):
    batch = recipes.ImageText(tokenize=tokenize, image_size=8, **settings).apply(
        {"image": IMAGE, "text": text}, mode="eval"
    )
    return batch["tokens"][0].tolist(), int(batch["token_mask"].sum())


@pytest.mark.parametrize(
    "result",
    [
        [7, 8],
        np.array([[7, 8]]),
        {"input_ids": [7, 8]},
        {"input_ids": [[5, 7, 8, 5, 5]], "attention_mask": [[0, 1, 1, 0, 0]]},
        types.SimpleNamespace(ids=[7, 8, 0], attention_mask=[1, 1, 0]),
    ],
)
def test_what_tokenizers_return_is_understood(result):
    assert tokens("a", lambda text: result, max_tokens=3, pad_token=9) == ([7, 8, 9], 2)


def test_only_an_argument_named_rng_gets_the_generator():
    def encode(*texts):
        return [len(texts)]

    encode.__signature__ = inspect.signature(lambda self, text, pair=None: None)  # As `tokenizers` shows it.
    assert tokens("a", encode, max_tokens=1) == ([1], 1)
    assert tokens("a", lambda text, rng: [int(rng.random() < 1)], max_tokens=1) == ([1], 1)


def test_cocos_captions_reach_the_batch(shared):
    source = jaxinput.open_source(shared / "data/coco/captions.json")
    batch = jaxinput.load("clip", data=source, global_batch_size=8, tokenize="bytes", max_tokens=200).batch_at(0)
    for index, ids, mask in zip(*(np.asarray(batch[key]) for key in ("index", "tokens", "token_mask")), strict=True):
        assert bytes((ids[mask][1:-1] - 3).tolist()).decode() in source[index]["text"]


def test_a_long_caption_is_cut_and_counted():
    with counters.collecting() as tally:
        assert tokens("é", max_tokens=4) == ([1, 0xC3 + 3, 0xA9 + 3, 2], 4)
        assert tokens([" ", b"abc"], max_tokens=3) == ([1, 100, 2], 3)
        assert tokens(["x", "abc"], max_tokens=3, keep_last_token=False, eval_caption=1) == ([1, 100, 101], 3)
        tokens("a", lambda text: [4, 0, 0])
    assert tally.counts == {"captions_truncated": 2, "captions_padded_already": 1}


@pytest.mark.parametrize("text", [[], "", None, 5, b"\xff", [["a"]]])
def test_a_record_without_a_caption_is_named(text):
    with pytest.raises(DataError, match="record 0"):
        jaxinput.load("clip", data=[{"image": IMAGE, "text": text}], global_batch_size=8).batch_at(0)


@pytest.mark.parametrize("tokenize", [str.split, lambda text: [2**40], lambda text: [np.random.randint(9999)], "gpt2"])
def test_a_tokenizer_that_cannot_work_is_refused(tokenize):
    with pytest.raises(ConfigError):
        jaxinput.load("clip", data=[{"image": IMAGE, "text": "a"}], global_batch_size=8, tokenize=tokenize).batch_at(0)


def test_the_caption_is_drawn_by_position(shapes, caplog):
    def letters(size):
        source = [{"image": IMAGE, "text": ["a", "b", "c"]}]
        loader = jaxinput.load("clip", data=source, global_batch_size=size, image_size=8, max_steps=96 // size)
        return np.concatenate([batch["tokens"][:, 1] for batch in loader]).tolist()

    drawn = letters(48)
    assert drawn == letters(96)
    assert all(drawn.count(token) > 20 for token in (100, 101, 102))
    assert "UTF-8 bytes" in caplog.text
    with pytest.raises(ConfigError, match=r"needs 'text'.*would fit"):
        jaxinput.load("clip", data=shapes, global_batch_size=8)


def test_all_views_come_from_one_decode_and_differ(shapes):
    with mock.patch.object(jpeg, "decode", wraps=jpeg.decode) as decode:
        batch = recipes.MultiView(image_size=32, num_local_views=3, local_size=16).apply(shapes[0], mode="train")
    assert decode.call_count == 1
    assert (batch["images"].shape, batch["local_images"].shape) == ((1, 2, 32, 32, 3), (1, 3, 16, 16, 3))
    assert len({view.tobytes() for key in ("images", "local_images") for view in batch[key][0]}) == 5


def test_views_travel_as_bytes(shapes):
    settings = {"data": shapes, "global_batch_size": 8, "image_size": 32, "local_size": 16, "dtype": "bfloat16"}
    plain, compact = jaxinput.load("dino", **settings), jaxinput.load("dino", compact=True, **settings)
    sent = compact.batch_at(1)
    for key in ("images", "local_images"):
        assert sent[key].dtype == np.uint8
        np.testing.assert_allclose(*map(np.float32, (compact.finish(sent)[key], plain.batch_at(1)[key])), atol=0.03)


def test_views_that_cannot_work_are_refused(shapes):
    def first(recipe):
        return Loader(shapes, recipe, global_batch_size=8).batch_at(0)

    crop, recipe = t.Squeeze(image_size=8), recipes.MultiView()
    noisy = t.Apply(lambda image: image + np.random.random(), key="image")
    for views, words in [
        ([[crop], []], "its own Views"),
        ([[t.MixUp()]], "cannot be part"),
        ([[crop, noisy]], "random by"),
    ]:
        with pytest.raises(ConfigError, match=words):
            first(recipe.replace("views", t.Views(views=views)))
    with pytest.raises(ConfigError, match="cannot follow several views"):
        first(recipes.MultiView(keep=["boxes"]))
    with pytest.raises(ConfigError, match="comes after 'views'"):
        first(recipe.insert(t.RandomFlip(), modes="train"))
    with pytest.raises(ConfigError, match="Leave layout out"):
        recipes.MultiView(layout="NCHW")


def test_a_saved_state_tells_views_apart(shapes):
    def batches(size):
        recipe = recipes.MultiView().replace("views", t.Views(views=[[t.Squeeze(image_size=size)]]))
        return iter(Loader(shapes, recipe, global_batch_size=8))

    with batches(8) as first, batches(9) as second, pytest.raises(ConfigError, match="step views"):
        second.set_state(first.get_state())
