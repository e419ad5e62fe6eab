import functools
import itertools
import tracemalloc

import h5py
import jax
import ml_dtypes
import numpy as np
import optax
import pytest
from flax import linen as nn
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import jaxinput
from jaxinput import DataError, Loader, transforms
from jaxinput.errors import ConfigError
from jaxinput.ops.video import DeferredClip, Scaling
from jaxinput.recipes import VideoClips
from tests.promises import built_by_hosts, check_promises

CLIP = (16, 128, 171, 3)


def clips(count, shape=(6, 10, 12, 3)):
    rng = np.random.default_rng(0)
    return [{"video": rng.integers(0, 256, shape, np.uint8), "label": n} for n in range(count)]


def first(source, recipe, size=8, **options):
    return Loader(source, recipe, global_batch_size=size, **options).batch_at(0, local=True)


def write(path, count):
    with h5py.File(path, "w") as file:
        images = file.create_dataset("images", (count, *CLIP), np.uint8)
        images[:8] = np.stack([clip["video"] for clip in clips(8, CLIP)])
        file["labels"] = np.arange(count) % 4
    return path


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return jaxinput.open_source(write(tmp_path_factory.mktemp("video") / "clips.h5", 8))


def test_evaluation_takes_the_middle_frames_and_the_centre():
    source = clips(3, (9, 10, 13, 3))
    batch = first(source, VideoClips(crop_size=(4, 6), num_frames=3, frame_stride=2), mode="eval")
    expected = np.stack([clip["video"][2:7:2, 3:7, 3:9] for clip in source]) / np.float32(255)
    np.testing.assert_array_equal(batch["videos"][:3], expected, strict=True)
    assert batch["labels"].tolist() == [0, 1, 2] + [-1] * 5
    assert first(source, VideoClips(crop_size=None), mode="predict").keys() == {"videos", "valid", "index"}


def test_training_draws_one_start_crop_and_flip_for_a_whole_clip():
    video = np.stack(np.indices((6, 5, 6), np.uint8), axis=-1)  # Each pixel holds its own place.
    recipe = VideoClips(crop_size=4, num_frames=3, frame_stride=2, stddev_rgb=1)
    seen = set()
    for clip in first([{"video": video, "label": 0}], recipe, 256)["videos"].astype(int):
        (start, top, left), step = clip.min(axis=(0, 1, 2)), clip[0, 0, 1, 2] - clip[0, 0, 0, 2]
        np.testing.assert_array_equal(clip, video[start::2, top : top + 4, left : left + 4][:3, :, ::step])
        seen.add((start, top, left, step))
    assert len(seen) == 2 * 2 * 3 * 2


@settings(max_examples=60)
@given(
    st.sampled_from([1, 2, 3]),
    st.sampled_from([np.uint8, np.uint16, np.float64]),
    st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16]),
    st.tuples(*[st.sampled_from([1, -1, 2])] * 3),
)
def test_a_deferred_clip_equals_numpy_to_the_bit(channels, stored, dtype, steps):
    frames = clips(1, (3, 5, 7, channels))[0]["video"].astype(stored)[tuple(slice(None, None, step) for step in steps)]
    mean, stddev = (10.5, 20.0, 30.25)[:channels], (58.395, 57.12, 255.0)[:channels]
    expected = ((frames.astype(np.float32) - np.float32(mean)) / np.float32(stddev)).astype(dtype)
    assert np.asarray(DeferredClip(frames, Scaling(mean, stddev)).astype(dtype)).tobytes() == expected.tobytes()


@pytest.mark.parametrize("scaling", [Scaling(0.0, 255.0), Scaling((10.5, 20.0, 30.25), (58.395, 57.12, 255.0))])
def test_rgb_bytes_of_any_width_and_direction_equal_numpy_to_the_bit(scaling):
    stored = clips(1, (3, 5, 27, 3))[0]["video"]
    for width, *steps in itertools.product(range(7, 27), *[(1, -1)] * 4):
        frames = stored[:, :, 1 : 1 + width][tuple(slice(None, None, step) for step in steps)]
        expected = (frames.astype(np.float32) - np.float32(scaling.mean)) / np.float32(scaling.stddev)
        assert np.asarray(DeferredClip(frames, scaling)).tobytes() == expected.tobytes()


@pytest.mark.parametrize("channels", [1, 3])
def test_resizing_is_pillows(channels):
    source = clips(1, (2, 30, 47, channels))
    video = first(source, VideoClips(crop_size=None, short_side=12, stddev_rgb=1), mode="eval")["videos"][0]
    expected = [Image.fromarray(frame.squeeze()).resize((18, 12), Image.BILINEAR) for frame in source[0]["video"]]
    np.testing.assert_allclose(video, np.reshape(expected, (2, 12, 18, channels)), atol=1)


def test_compact_batches_are_bytes_that_finish_to_the_same_values():
    recipe = VideoClips(crop_size=8, mean_rgb=(100, 110, 120), stddev_rgb=60)
    loader = Loader(clips(15), recipe, global_batch_size=16, num_epochs=1, compact=True)
    assert loader.element_spec["videos"].dtype == np.uint8
    expected = first(clips(15), recipe, 16, num_epochs=1)["videos"]
    np.testing.assert_allclose(jax.jit(loader.finish)(loader.batch_at(0))["videos"], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("recipe", "video", "message"),
    [
        (VideoClips(crop_size=11), (6, 10, 12, 3), "10 x 12, too small .* short_side=11"),
        (VideoClips(crop_size=4, num_frames=4, frame_stride=2), (6, 10, 12, 3), "6 frames, .* spans 7"),
        (VideoClips(crop_size=4), (10, 12, 3), r"must be \[T, H, W, C\]"),
        (VideoClips(crop_size=4, mean_rgb=(1, 2, 3)), (6, 10, 12, 1), "Give one number"),
    ],
)
def test_a_clip_that_does_not_fit_is_named(recipe, video, message):
    with pytest.raises(DataError, match=f"record 0: .*{message}"):
        first(clips(1, video), recipe)


def test_promises(tmp_path):
    with h5py.File(tmp_path / "clips.h5", "w") as file:  # Only h5py can read this compression.
        file.create_dataset("images", data=[clip["video"] for clip in clips(11)], compression="lzf")
        file["labels"] = np.arange(11)
    source = jaxinput.open_source(tmp_path / "clips.h5")
    source[0]  # The workers start from a source that has been read.
    recipe = VideoClips(crop_size=8, num_frames=4)
    check_promises(functools.partial(Loader, source, recipe, global_batch_size=8), workers=True)


def test_a_users_function_sets_the_spec_and_must_draw_from_rng(stored):
    def crop(video, rng):
        top, left = rng.integers(17), rng.integers(60)
        return video[:, top : top + 112, left : left + 112] / 255

    def global_crop(video):
        return video[:, np.random.randint(17) :][:, :112, :112] / 255

    spec = Loader(stored, [transforms.Apply(crop, key="video")], global_batch_size=8).element_spec
    assert (spec["videos"].shape, spec["videos"].dtype) == ((8, 16, 112, 112, 3), np.float32)
    with pytest.raises(ConfigError, match=r"global np\.random.*rng\.integers"):
        first(stored, [transforms.Apply(global_crop, key="video")])


def test_a_clip_of_another_length_names_both_shapes():
    with pytest.raises(DataError, match=r"record 1: .*'videos'.*\(5, 4, 4, 3\).*\(6, 4, 4, 3\)"):
        first(clips(1) + clips(1, (5, 10, 12, 3)), VideoClips(crop_size=4), mode="eval")


def test_a_flax_model_made_from_the_spec_alone_takes_a_step(stored):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, videos):
            features = nn.Conv(4, (1, 4, 4), strides=(4, 16, 16))(videos - 0.5)
            return nn.Dense(4)(features.reshape(len(videos), -1))

    def loss(params, batch):
        logits = Model().apply(params, batch["videos"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    def step(params, batch):
        before, gradients = jax.value_and_grad(loss)(params, batch)
        return before, loss(jax.tree.map(lambda value, slope: value - 0.01 * slope, params, gradients), batch)

    loader = jaxinput.load("video_clips", data=stored, global_batch_size=8)
    spec = loader.element_spec
    assert (spec["videos"].shape, spec["videos"].dtype) == ((8, 16, 112, 112, 3), np.float32)
    params = jax.jit(lambda key: Model().lazy_init(key, spec["videos"]))(jax.random.key(0))
    compiled = jax.jit(step).lower(params, spec).compile()
    before, after = compiled(params, loader.batch_at(0))
    assert 0 < after < before


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(count):
        path = write(tmp_path / f"{count}.h5", count)  # What is not written takes no disk.
        tracemalloc.start()
        try:
            loader = jaxinput.load("video_clips", data=path, global_batch_size=8)
            for step in range(12):
                built_by_hosts(loader, step, 1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            path.unlink()

    peak(9)  # Imports and compilation.
    assert peak(5797) < peak(8) + 2 * np.prod(CLIP)
