"""The augmentations against the recorded outputs of google/automl, with its random draws pinned."""

import json

import numpy as np
import pytest

from jaxinput.ops.augment import colour, gridmask, operations, policies, tables
from jaxinput.ops.augment.draws import Draws
from jaxinput.ops.augment.operations import Scene, Step
from jaxinput.ops.warp_parts import PolicyMove


class Pinned(Draws):
    """Draws as they were pinned for the recording: `integers` first, and then the middle of each range."""

    def __init__(self, u=0.99, integers=(), weights=()):
        self.u, self.integers, self.weights = u, list(integers), list(weights)

    def chance(self, probability):
        return self.u + probability >= 1

    def integer(self, low, high):
        value = self.integers.pop(0) if self.integers else low + (high + 1 - low) // 2
        assert low <= value <= high
        return value

    def order(self, size):
        return list(range(size))

    def dirichlet(self, alpha, size):
        return self.weights.pop(0)


@pytest.fixture(scope="module")
def cases(shared):
    """Gives a file's cases, each with its arrays and its input scene."""

    def read(name, count):
        inputs = dict(np.load(shared / "golden/augment/inputs.npz"))
        arrays = dict(np.load(shared / f"golden/augment/{name}.npz"))
        found = json.loads(str(arrays["cases"]))
        assert len(found) == count
        for i, case in enumerate(found):
            case["arrays"] = {key.split("/")[1]: arrays[key] for key in arrays if key.startswith(f"{i}/")}
            source = case.get("input")
            if source in arrays:
                case["boxes"] = arrays[source]
            elif source:
                boxes = inputs[f"{source}/boxes"]
                case["scene"] = Scene(inputs[f"{source}/image"], boxes, True)
        return found

    return read


def our_name(upstream):
    if upstream.endswith("_Only_BBoxes"):
        return "in:" + upstream.removesuffix("_Only_BBoxes")
    return upstream.removesuffix("_BBox").replace("BBox_Cutout", "BoxCutout")


def describe(case):
    return str({key: value for key, value in case.items() if key not in ("arrays", "scene", "boxes")})


def assert_boxes(boxes, case, key="boxes"):
    assert boxes.dtype == np.float32
    np.testing.assert_allclose(boxes, case["arrays"][key], rtol=0, atol=1e-6, err_msg=describe(case))


def assert_pixels(image, case, key="image"):
    """Exact, which is stricter than the recording's notes ask for."""
    np.testing.assert_array_equal(image, case["arrays"][key], err_msg=describe(case), strict=True)


@pytest.mark.parametrize(("name", "count"), [("ops_colour", 37), ("ops_geometry", 23), ("ops_inside_boxes", 11)])
def test_operations(cases, name, count):
    for case in cases(name, count):
        draws = Pinned(integers=case["int_draws"])
        step = Step(our_name(case["op"]), 1.0, case["level"])
        result = operations.apply(case["scene"], step, case["sign"], draws)
        assert not draws.integers
        assert_boxes(result.boxes, case)
        if step == (
            "Solarize",
            1.0,
            10,
        ):  # The reference's threshold of 256 wraps to 0 here, and ours does not.
            np.testing.assert_array_equal(result.image, case["scene"].image)
            assert_pixels(colour.solarize(case["scene"].image, 0), case)
        else:
            assert_pixels(result.image, case)


def test_contrast_uses_the_mean_and_not_the_pixel_count(cases):
    for case in cases("contrast_2020", 2):
        result = operations.apply(case["scene"], Step("Contrast", 1.0, case["level"]), 1, Pinned())
        assert np.abs(result.image.astype(int) - case["arrays"]["image"]).mean() > 10


def test_boxes_of_full_size_images(cases):
    for case in cases("boxes_full_size", 50):
        move = operations.MOVES[our_name(case["op"])](case["sign"] * case["level"] / 10)
        assert_boxes(
            PolicyMove(tuple(case["image_hw"]), move, keep_border_strips=True).fractions(case["boxes"])[0], case
        )


def test_every_sub_policy(cases):
    for case in cases("policies", 110):
        draws = Pinned(case["u"], [case["sub_policy"]])
        result = policies.auto_augment(case["scene"], tables.POLICIES[case["policy"]], draws)
        assert_pixels(result.image[::9, ::9], case, "sample")
        assert_boxes(result.boxes, case)


def test_rand_augment(cases):
    for case in cases("randaugment", 15):
        draws = Pinned(case["u"], [case["op_index"]])
        result = policies.rand_augment(case["scene"], draws, num_layers=1, magnitude=case["magnitude"])
        assert_pixels(result.image[::9, ::9], case, "sample")
        assert_boxes(result.boxes, case)


def aug_mix(case, policy, sub_policy):
    draws = Pinned(case["u"], [sub_policy], [case["weights"], [case["m"], 1 - case["m"]]])
    return policies.aug_mix(case["scene"], policy, draws, width=len(case["weights"]), depth=case["depth"], alpha=1)


def test_aug_mix(cases):
    for case in cases("augmix", 4)[:3]:
        assert_pixels(aug_mix(case, tables.POLICIES[case["policy"]], case["sub_policy"]), case)
        assert_boxes(case["scene"].boxes, case, "ref_boxes")


def test_aug_mix_leaves_out_the_rotation_that_the_reference_mixes_in(cases):
    case = cases("augmix", 4)[3]
    mixed = aug_mix(case, tables.POLICIES[case["policy"]], case["sub_policy"])
    np.testing.assert_array_equal(mixed, aug_mix(case, [(Step("Color", 1.0, 6),)], 0))
    assert np.abs(mixed.astype(int) - case["arrays"]["image"]).mean() > 5


def test_grid_mask(cases):
    for case in cases("gridmask", 5):
        grid = gridmask.Grid(case["period"], case["start_y"], case["start_x"], case["degrees"])
        masked = gridmask.grid_mask(np.ones((*case["image_hw"], 3), np.uint8), grid, ratio=0.6)
        np.testing.assert_array_equal(masked, np.dstack([case["arrays"]["mask"]] * 3), err_msg=describe(case))
