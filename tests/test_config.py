import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxinput
from jaxinput import ConfigError, recipes, transforms
from jaxinput.config import resolve
from tests.promises import assert_same


@pytest.fixture
def config(tmp_path):
    def write(text, name="config.yaml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


def test_a_file_overrides_its_base_and_keywords_override_the_file(config, tmp_path):
    jaxinput.write_shapes(tmp_path / "beside", 3)
    config("base: efficientdet-lite0\nseed: 4\njitter_min: 5e-1\ndata: beside\n", "base.yaml")
    loader = jaxinput.load(config("base: base.yaml\nimage_size: 64x32\nmode: train"), mode="eval", global_batch_size=8)
    settings = {"anchor_scale": 3, "mean_rgb": 127, "stddev_rgb": 128, "jitter_min": 0.5}
    assert loader.recipe == recipes.EfficientDet(image_size="64x32", **settings)
    assert (loader.mode, loader.num_steps, iter(loader).get_state()["fingerprint"]["seed"]) == ("eval", 1, 4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("word", "value"), [("no", False), ("False", False), ("on", True), ("Yes", True)])
def test_files_as_people_save_them(config, encoding, word, value):
    path = config(f"# café\r\nrecipe: retina_net\r\n\r\ninput_rand_hflip: {word}  \r\n", encoding=encoding)
    assert resolve(path, {}).recipe == recipes.RetinaNet(input_rand_hflip=value)


def test_a_spelled_list_equals_the_same_list_in_python(config, shapes):
    def shift(example, rng, most):
        return {**example, "shift": rng.uniform(0, most)}

    text = """
        transforms:
          train: [Decode, random_flip, {Squeeze: {image_size: 16}}, {shift: {most: 3}}, PadInstances]
          eval:
            - Decode
            - Squeeze:
                image_size: 8
            - PadInstances
    """
    options = {"data": shapes, "global_batch_size": 8, "custom_transforms": {"shift": shift}}
    steps = [transforms.Decode(), transforms.RandomFlip(), transforms.Squeeze(image_size=16)]
    steps += [transforms.Apply(lambda example, rng: shift(example, rng, 3), name="shift"), transforms.PadInstances()]
    expected = jaxinput.Loader(shapes, steps, global_batch_size=8).batch_at(0)
    assert_same(jaxinput.load(config(text), **options).batch_at(0), expected)
    assert jaxinput.load(config(text), mode="predict", **options).element_spec["images"].shape == (8, 8, 8, 3)
    with pytest.raises(ConfigError, match="no transform 'shift'"):
        jaxinput.load(config(text), data=shapes, global_batch_size=8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: ssd\nimagesize: 3", r"config\.yaml: There is no setting 'imagesize'\. Did you mean 'image_size'"),
        ("base: retinanet\ntrain_scale_min: 1", "Use jitter_min"),
        ("base: retinanet\nimage_size: [1, 2, 3]", r"image_size=\[1, 2, 3\] is not valid"),
        ("base: efficientdet_d9", "no preset or config file 'efficientdet_d9'"),
        ("base: config.yaml", "never ends"),
        ("recipe: os.system", "no recipe 'os.system'"),
        ("transforms: {train: [os.system]}", "no transform 'os.system'"),
        ("transforms: {train: [{Pad: {size: 3}}]}", "Pad has no setting 'size'"),
        ("transforms: {train: [ScaleJitter]}", "image_size"),
        ("transforms: {test: [Decode]}", "unknown mode 'test'"),
        ("transforms: {train: [Decode]}\nmode: eval", "no list for eval"),
        ("recipe: !!python/object/apply:os.getpid []", "line 1: this is not valid YAML"),
        ("seed: 1\nseed: 2", "line 2.*duplicate key"),
        ("image_size: 3", "names no recipe"),
        ("", "`key: value` lines"),
        ("a: " + "[" * 5000, "not valid YAML"),
        ("a: &a [*a]", "limit of 1 MiB"),
        (
            "x0: &x0 [1]\n" + "".join(f"x{n + 1}: &x{n + 1} [*x{n}, *x{n}, *x{n}]\n" for n in range(40)),
            "limit of 1 MiB",
        ),
        ("#" * 2**20 + "\nrecipe: SSD", "limit of 1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_config_is_refused_with_the_cause(config, text, message):
    with pytest.raises(ConfigError, match=message):
        resolve(config(text), {})


values = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 2**70) | st.floats() | st.sampled_from(["", "flip", "Pad", "train"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["transform", "train", "Pad"]), inner),
    max_leaves=5,
)
keys = ["transforms", "insert", "remove", "recipe", "image_size", "aspect_ratios", "anchor_scale", "dtype", "keep"]


@given(st.sampled_from(["efficientdet_d0", "ssd", "mask_rcnn"]), st.sampled_from(keys), values)
def test_any_value_gives_a_recipe_or_a_config_error(preset, key, value):
    try:
        assert isinstance(resolve(preset, {key: value}).recipe, recipes.Recipe)
    except ConfigError as error:
        assert str(error).startswith(f"{preset}: ")


def test_numpy_values_are_settings_too():
    recipe = recipes.EfficientDet(image_size=np.int64(64), mean_rgb=np.float32([1, 2, 3]), dtype=np.float16)
    assert recipe == recipes.EfficientDet(image_size=64, mean_rgb=(1, 2, 3), dtype="float16")


def test_every_public_name_imports_without_a_backend_or_tensorflow():
    program = """
import sys, jax, jaxinput
for module in (jaxinput, jaxinput.recipes, jaxinput.transforms):
    [getattr(module, name) for name in module.__all__]
print(jax._src.xla_bridge.backends_are_initialized(), {"tensorflow", "torch"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False set()\n"
