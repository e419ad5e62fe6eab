import dataclasses

import grain
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxinput
from jaxinput import ConfigError, DataError, Loader, fields, recipes
from jaxinput import transforms as t
from tests.transforms.scenes import FIELDS, SCENES, assert_on_objects, rows_of

BOXES = ["boxes", "classes", "masks"]


def small(**settings):
    return recipes.RetinaNet(image_size=128, **settings)


def first(source, recipe, **options):
    return Loader(source, recipe, global_batch_size=8, **options).batch_at(0, local=True)


def changed(**changes):
    return [{**scene, **{key: change(scene) for key, change in changes.items()}} for scene in SCENES]


class Named(list):
    def __init__(self, keypoint_names=None, flip_idx=None):
        super().__init__(changed(keypoints=lambda scene: scene["tips"]))
        self.keypoint_names, self.flip_idx = keypoint_names, flip_idx


def test_standard_keys_need_no_declaration():
    source = changed(
        label_map=lambda scene: scene["parts"].astype(np.int64),
        segment_map=lambda scene: scene["parts"],
        depth=lambda scene: scene["parts"] * 3.5,
        quads=lambda scene: scene["boxes"][:, [[0, 1], [0, 3], [2, 3], [2, 1]]].astype(int),
    )
    batch = first(source, small(fields=FIELDS, keep=["label_map", "segment_map", "depth", "quads", *BOXES]))
    padding = batch["parts"] == 9
    assert padding.any()
    assert_array_equal(batch["label_map"], np.where(padding, 255, batch["parts"]))
    assert_array_equal(batch["segment_map"], np.where(padding, 0, batch["parts"]))
    assert_array_equal(batch["depth"], np.where(padding, 0, batch["parts"] * 3.5))
    assert_allclose(np.concatenate([batch["quads"].min(2), batch["quads"].max(2)], -1), batch["boxes"], atol=1.01)
    assert [batch[key].dtype for key in ("label_map", "depth", "quads")] == [np.int32, np.float32, np.float32]


def test_padding_rows_hold_the_fill():
    source = changed(label_map=lambda scene: scene["parts"])[:5]
    batch = first(source, small(fields=FIELDS, keep=["label_map"]), mode="eval")
    assert [np.unique(batch[key][5:]).tolist() for key in ("parts", "heat", "label_map")] == [[9], [-1], [255]]
    assert not batch["tips"][5:, ..., 2].any()


def test_a_field_may_be_made_by_a_transform_and_be_absent_in_predict_mode():
    recipe = recipes.Classification(image_size=32, fields={"red": fields.Dense()})
    source = [{"image": scene["image"], "label": 0} for scene in SCENES]
    batch = first(source, recipe.insert(lambda e: {**e, "red": e["image"][..., 0] / 1}, after="decode"))
    assert_allclose(batch["red"], batch["images"][..., 0] * 58.395 + 123.675, atol=0.01)
    assert "red" not in first(source, recipe, mode="predict")


def test_a_plain_list_and_a_grain_chain_declare_fields():
    steps = [t.DeclareFields(fields=FIELDS), t.Decode(masks=True), t.RandomFlip(), t.Letterbox(image_size=96)]
    steps += [t.Normalize(), t.PadInstances(max_instances_per_image=4)]
    assert sum(map(assert_on_objects, rows_of(first(SCENES, steps)))) > 16
    chain = (
        grain.MapDataset.source(SCENES)
        .seed(0)
        .apply([*small(fields=FIELDS, keep=BOXES).transforms("train"), t.Render()])
    )
    assert sum(assert_on_objects({**example, "images": example["image"]}) for example in chain) > 16


def test_a_config_declares_fields_and_a_state_knows_them(tmp_path):
    (tmp_path / "own.yaml").write_text(
        "recipe: RetinaNet\nimage_size: 128\nfields:\n  parts: {label_map: {fill: 9}}\n  heat: {Dense: {fill: -1}}\n"
        "  tips:\n    Points: {flip_pairs: [[0, 1]], per_instance: yes}\n"
    )
    loader = jaxinput.load(tmp_path / "own.yaml", data=SCENES, global_batch_size=8)
    assert loader.recipe == small(fields=FIELDS)
    assert hash(loader.recipe) == hash(small(fields=FIELDS))
    other = Loader(SCENES, small(fields={**FIELDS, "parts": fields.LabelMap()}), global_batch_size=8)
    with iter(loader) as saved, iter(other) as resumed, pytest.raises(ConfigError, match="fill"):
        resumed.set_state(saved.get_state())


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"heat": "Dens"}, "Did you mean 'Dense'"),
        ({"heat": fields.Dense}, "Give an instance"),
        ({"boxes": fields.Points()}, "keep="),
        (["heat"], "keys with kinds"),
        ({"tips": {"Points": {"flip_pairs": [[0, 1], [1, 2]]}}}, "names a point twice"),
    ],
)
def test_a_bad_declaration_is_refused(value, message):
    with pytest.raises(ConfigError, match=message):
        small(fields=value)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("parts", lambda value: value[::2], r"'parts' is declared as LabelMap.*upright image's size"),
        ("parts", lambda value: value / 2, r"'parts'.*float64.*fields.Dense"),
        ("heat", lambda value: value.astype(np.uint8), r"'heat'.*cannot hold fill=-1"),
        ("heat", lambda value: b"PNG", r"'heat'.*bytes"),
        ("tips", lambda value: value.reshape(len(value), -1), r"'tips'.*\[\.\.\., 2\]"),
        ("tips", lambda value: value[:, :1], "'tips'.*no point 1"),
        ("tips", lambda value: value[1:], "'tips' has . entries"),
    ],
)
def test_a_declared_field_that_does_not_fit_is_an_error(key, change, message):
    with pytest.raises(DataError, match=f"record .*{message}"):
        first(changed(**{key: lambda scene: change(scene[key])}), small(fields=FIELDS))


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"keep": ["parts"]}, "'parts' does not follow the image"),
        ({"instance_keys": ["tips"]}, "'tips' does not follow the image"),
        ({"keep": ["depth"]}, "'depth' does not follow the image: it is float64 [4, 4]"),
        ({"keep": ["masks"]}, "several values"),
        ({"keep": ["keypoints"]}, "none changed places"),
        ({"fields": {"parts": fields.Plain()}}, None),
        ({"keep": ["boxes"]}, None),
    ],
)
def test_what_is_kept_but_not_moved_is_warned_of(settings, warning, caplog):
    scene = {**SCENES[0], "depth": np.ones((4, 4)), "keypoints": SCENES[0]["tips"]}
    scene["masks"] = scene["masks"] * np.where(np.arange(scene["masks"].shape[2]) % 2, 7, 3.5)
    if "keypoints" not in settings.get("keep", ()):
        del scene["keypoints"]
    first([scene], small(**settings))
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(
    "source",
    [
        Named(["left_eye", "right_eye", "nose"]),
        Named(["LEye", "REye", "tail"]),
        Named(["lwrist", "rwrist", "lip"]),
        Named(["a", "b", "c"], [1, 0, 2]),
    ],
)
def test_flip_pairs_come_from_the_dataset(source):
    batch = first(source, small(fields=FIELDS, keep=["keypoints"]))
    assert_array_equal(batch["keypoints"], batch["tips"])


def test_named_keypoints_are_not_flipped_without_pairs():
    source = Named(["wing", "other wing", "tail"])
    with pytest.raises(ConfigError, match=r"'flip' mirrors.*keypoints.*flip_pairs"):
        Loader(source, small(keep=["keypoints"]), global_batch_size=8)
    for recipe in (
        small(keep=["keypoints"], input_rand_hflip=False),
        small(fields={"keypoints": fields.Points(flip_pairs=())}),
    ):
        assert first(source, recipe)["keypoints"].shape == (8, 100, 3, 3)

    class Mirror(t.Geometric):
        def warp(self, size, example, rng):
            return t.Warp.flip(size)

    with pytest.raises(ConfigError, match="flip_pairs"):
        first(source, small(keep=["keypoints"]).replace("flip", Mirror()))


def test_a_target_refuses_to_be_warped():
    def centres(example):
        return {**example, "centres": np.zeros((4, 4))}

    recipe = small(fields={"centres": fields.Target()})
    assert first(SCENES, recipe.insert(centres, after="pad"))["centres"].shape == (8, 4, 4)
    with pytest.raises(ConfigError, match="'centres' is a target"):
        Loader(SCENES, recipe.insert(centres, before="pad"), global_batch_size=8)


@pytest.mark.parametrize(("key", "reason"), [("segment_map", "clash"), ("corner", "per_instance")])
def test_a_mosaic_refuses_what_it_cannot_join_if_that_is_wanted(key, reason):
    source = changed(segment_map=lambda scene: scene["parts"], corner=lambda scene: [[1, 2]])
    wanted = small(keep=[key], fields={"corner": fields.Points()} if key == "corner" else {})
    with pytest.raises(ConfigError, match=f"{key}.*{reason}"):
        first(source, wanted.insert(t.Mosaic(), after="resize"))
    assert first(source, small().insert(t.Mosaic(), after="resize"))["valid"].all()


@pytest.mark.parametrize("extra", [t.Letterbox(image_size=64), t.RandomAffine(degrees=90), t.RandomFlip(vertical=True)])
def test_fields_follow_a_video(extra):
    source = [{**scene, "video": scene["image"][None].repeat(2, 0), "label": 0} for scene in SCENES]
    source = [{key: value for key, value in each.items() if key != "image"} for each in source]
    recipe = recipes.VideoClips(
        short_side=90, crop_size=80, mean_rgb=t.Normalize().mean_rgb, stddev_rgb=t.Normalize().stddev_rgb
    )
    recipe = dataclasses.replace(recipe, fields=FIELDS, keep=BOXES).insert(extra, before="normalize", modes="train")
    rows = rows_of(first(source, recipe.insert(t.PadInstances(max_instances_per_image=4))))
    assert sum(assert_on_objects({**row, "images": row["videos"][1]}, tight=False) for row in rows) > 16


def test_a_pad_value_is_the_same_colour_before_and_after_normalising():
    pad = t.Pad(image_size=128, fill=(10, 20, 30))
    early, late = (
        first(SCENES, recipe, mode="eval")
        for recipe in (small().insert(pad, before="normalize"), small().replace("pad", pad))
    )
    assert_allclose(early["images"], late["images"], atol=1e-5)
    assert_allclose(
        late["images"][0, -1, -1] * t.Normalize().stddev_rgb + t.Normalize().mean_rgb, (10, 20, 30), atol=1e-3
    )


def unchanged(example):
    return example


@pytest.mark.parametrize("later", [t.Pad(image_size=160, fill=114), t.RandomAffine(degrees=30)])
def test_a_fill_is_normalised_after_a_function_too(later):
    recipe = small().insert(later, name="later", after="pad", modes="train")
    rendered = recipe.insert(unchanged, after="normalize")
    assert_allclose(first(SCENES, rendered)["images"], first(SCENES, recipe)["images"], atol=1e-4)


def test_a_fill_suits_normalised_frames_and_is_warned_of_beside_small_pixels(caplog):
    clips = [{"video": np.zeros((1, 20, 40, 3), np.uint8), "label": 0}]
    recipe = recipes.VideoClips(crop_size=None).insert(t.Letterbox(image_size=40), after="normalize")
    assert_allclose(np.unique(first(clips, recipe)["videos"]), [0, 114 / 255], atol=1e-6)
    first([{"image": np.full((20, 40, 3), 0.5)}], [t.Decode(), t.Letterbox(image_size=40)])
    assert "fill=None" in caplog.text


def test_a_colour_that_only_some_examples_get_is_compact():
    class Frame(t.Geometric):
        def warp(self, size, example, rng):
            return t.Warp.pad(size, (140, 140), 5, 5, fill=114) if rng.random() < 0.5 else t.Warp.identity(size)

    source = [{"image": scene["image"], "label": 0} for scene in SCENES]
    recipe = recipes.Classification(image_size=32).insert(Frame(), before="crop", modes="train")
    compact = Loader(source, recipe, global_batch_size=8, compact=True)
    assert_allclose(
        compact.finish(compact.batch_at(0, local=True))["images"], first(source, recipe)["images"], atol=0.01
    )


def test_a_function_that_moves_a_standard_field_is_warned_of_until_it_is_declared(caplog):
    def scale(example):
        return {**example, "keypoints": example["keypoints"] / example["image_scales"]}

    source, recipe = Named(), small(instance_keys=["keypoints"], input_rand_hflip=False).insert(scale, after="resize")
    batch = first(source, dataclasses.replace(recipe, fields={"keypoints": fields.Plain(), "tips": FIELDS["tips"]}))
    assert_allclose(batch["keypoints"][..., :2], batch["tips"][..., :2], atol=1)
    assert not caplog.text
    first(source, recipe)
    assert "moved twice" in caplog.text


def test_keypoints_that_nobody_asked_for_stop_nothing():
    flat = Named(["head", "tail", "foot"])
    flat[:] = changed(keypoints=lambda scene: scene["tips"].reshape(-1, 9))
    for source in (Named(["head", "tail", "foot"]), flat):
        assert first(source, small(keep=["boxes"]).insert(unchanged, after="decode"))["valid"].all()


@pytest.mark.parametrize("boxes", [np.ones((2, 3, 4)), [[[1, 2, 3, 4]], []], [1, 2, 3, 4], np.ones((2, 4))])
def test_boxes_by_frame_neither_stop_a_video_nor_hold_its_points_back(boxes):
    clips = [{"video": np.zeros((2, 40, 60, 3), np.uint8), "label": 0, "boxes": boxes, "classes": [1], "tip": [20, 30]}]
    batch = first(clips, recipes.VideoClips(crop_size=32, fields={"tip": fields.Points()}), mode="eval")
    assert batch["tip"][0].tolist() == [16, 16]


@pytest.mark.parametrize(
    ("kind", "message"),
    [({"Dense": {"fill": "n/a"}}, "'heat': Dense: fill="), ({"Dense": None, "fill": 0}, "'heat'.*In a config, write")],
)
def test_a_kind_that_a_config_miswrites_is_named(kind, message):
    with pytest.raises(ConfigError, match=message):
        small(fields={"heat": kind})
