"""Mask R-CNN against its references' recorded outputs, at the recordings' tolerances."""

import io
import json
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import jaxinput
from jaxinput.ops.anchor_sampling import sample_balanced
from jaxinput.recipes import MaskRCNN
from tests.parity.replay import one_device, recorded_example, replay, settings_of

RESIZES = ("square", "fit", "short_crop", "short_long")
TINY = {"min_level": 5, "gt_mask_size": 8}
TINY_SIDES = {"image_size": (64, 128), "short_side_image_size": 60, "long_side_max_image_size": 100}


@pytest.fixture
def folder(shared):
    return shared / "golden/mask-rcnn"


def joined(row, name, width):
    return np.concatenate([row[key].reshape(-1, width) for key in sorted(row) if key.startswith(name)])


def png(mask):
    buffer = io.BytesIO()
    Image.fromarray(mask).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def replayed(shared, case, params, encode=np.asarray, **changes):
    height, width, _ = case["in_shape"].tolist()
    example = recorded_example(shared, case, (height, width))
    if "in_masks_packed" in case:
        example["masks"] = [encode(mask) for mask in np.unpackbits(case["in_masks_packed"], axis=-1)[..., :width]]
    example["row"] = np.arange(len(example["boxes"]))
    settings = settings_of(MaskRCNN, params) | changes
    if params["jitter"]:
        settings["jitter_min"] = settings["jitter_max"] = float(case["scale_draw"])
    draws = {"flip": [0.0 if case["flip"] else 0.9], "resize": [0.0, *case["offset_draws"].tolist()]}
    return replay(example, MaskRCNN(**settings, instance_keys=["row"]), params["mode"], draws)


def assert_picture(row, case):
    image = row["images"]
    assert_array_equal(image.shape, case["image_shape"])
    assert_allclose(image[case["image_rows"]][:, case["image_cols"]], case["image_sample"], rtol=0, atol=1e-4)
    assert_allclose(image.sum(0, np.float64).sum(0) / image[..., 0].size, case["image_mean"], rtol=0, atol=1e-4)
    height, width = case["content_size"]
    assert image[height - 1, width - 1].any()
    assert not image[height:].any()
    assert not image[:, width:].any()
    assert_allclose(row["image_info"], case["image_info"], rtol=1e-6)


def assert_masks(row, case):
    expected, faulty = case["cropped_gt_masks"].astype(np.float32), case["mask_edge_fault"]
    masks, unused = np.split(row["cropped_gt_masks"], [len(expected)])
    assert_allclose(masks[~faulty], expected[~faulty], rtol=0, atol=2e-3)
    assert_allclose(masks[faulty, :-3, :-3], expected[faulty, :-3, :-3], rtol=0, atol=2e-3)
    assert len(masks) + len(unused) == 100
    assert (unused == -1).all()


def assert_targets(row, everything, case):
    """`everything` is the same example with so many samples that every anchor is sampled that can be."""
    assert_array_equal([row[key].shape for key in sorted(row) if key.startswith("score_")], case["level_shapes"])
    scores, boxes = joined(row, "score_targets", 1)[:, 0], joined(row, "box_targets", 4)
    labels = np.zeros(len(scores), np.int32)
    labels[case["pos_index"]], labels[case["ignore_index"]] = 1, -1
    assert_array_equal(joined(everything, "score_targets", 1)[:, 0], labels)
    assert (scores == 1).sum() == len(case["sampled_pos_index"])
    assert (scores == 0).sum() == len(case["sampled_neg_index"])
    assert_array_equal(scores[scores >= 0], labels[scores >= 0])
    assert_allclose(boxes[case["pos_index"]], case["pos_box_targets"].reshape(-1, 4), rtol=0, atol=1e-5)
    boxes[case["pos_index"]] = 0
    assert not boxes.any()


def test_examples(shared, folder, subtests):
    paths = [path for path in sorted(folder.glob("*.npz")) if path.name.startswith(RESIZES)]
    assert len(paths) == 26
    for path in paths:
        with subtests.test(path.stem):
            case = dict(np.load(path))
            params = json.loads(str(case["params"]))
            row = replayed(shared, case, params, png if len(case["in_boxes"]) <= 10 else np.asarray)
            assert_picture(row, case)
            if "kept" in case:
                assert_array_equal(row["row"][: len(case["kept"]) + 1], [*case["kept"], -1])
            for key in case.keys() & {"gt_boxes", "gt_classes", "groundtruth_data"}:
                assert_allclose(row[key], case[key], rtol=0, atol=1e-3, strict=True)
            if params["mode"] == "predict":
                assert row.keys() == {"images", "image_info", "source_ids", "groundtruth_data", "valid", "index", "row"}
                continue
            assert_masks(row, case)
            everything = replayed(shared, case, params, rpn_batch_size_per_im=10**7, include_mask=False)
            assert_targets(row, everything, case)


def test_anchors(recording):
    sets = np.load(recording("mask-rcnn/anchors.npz"))
    for name in ("small", "other", "square", "landscape", "portrait"):
        anchors = MaskRCNN(resize="fit", **json.loads(str(sets[f"{name}_params"]))).anchors
        assert len(anchors) == sets[f"{name}_count"]
        assert_array_equal(anchors.boxes[sets[f"{name}_index"]], sets[f"{name}_boxes"])
        assert zlib.crc32(anchors.boxes.tobytes()) == sets[f"{name}_crc32"]
    recipe = MaskRCNN(resize="short_long")
    sums = [zlib.crc32(recipe.anchors_for(canvas).boxes.tobytes()) for canvas in recipe.canvases]
    assert sums == [sets["landscape_crc32"], sets["portrait_crc32"]]
    assert zlib.crc32(MaskRCNN().anchors.boxes.tobytes()) == sets["square_crc32"]


@pytest.mark.parametrize("resize", RESIZES)
def test_resized_sizes(recording, resize):
    table = np.load(recording("mask-rcnn/resize_sizes.npz"))
    (step,) = (step for step in MaskRCNN(resize=resize).transforms("eval") if step.name == "resize")
    sizes = []
    for size in table["source_sizes"].tolist():
        example = {"image": np.broadcast_to(np.uint8(0), (*size, 3))}
        image = (step.map(example) if hasattr(step, "map") else step.random_map(example, None))["image"]
        sizes.append((image.rows.size, image.columns.size))
    assert_array_equal(sizes, table[resize])


@pytest.mark.parametrize("name", ["few", "many", "other", "scarce"])
def test_sampling_statistics(folder, name):
    recorded = np.load(folder / "rpn_sampling.npz")
    case = {key.removeprefix(f"{name}_"): recorded[key] for key in recorded}
    positives, total, rng = case["pos_index"], int(case["num_anchors"]), np.random.default_rng(0)
    occupied = np.concatenate([positives, case["ignore_index"]])
    settings = {"count": int(case["batch_size"]), "positive_share": float(case["fg_fraction"]), "uniform": rng.random}
    draws = [sample_balanced(positives, occupied, total, **settings) for _ in range(case["draws"])]
    assert {(len(set(a.tolist())), len(set(b.tolist()))) for a, b in draws} == {tuple(case["num_sampled"])}
    chosen, negatives = (np.concatenate(part) for part in zip(*draws, strict=True))
    assert np.isin(chosen, positives).all()
    assert not np.isin(negatives, occupied).any()
    frequency = np.bincount(chosen, minlength=total)[positives] / len(draws)
    assert_allclose(frequency, case["pos_frequency"], rtol=0, atol=0.15)
    shares = np.histogram(negatives, np.cumsum([0, *case["level_counts"]]))[0] / len(negatives)
    assert_allclose(shares, case["neg_level_share"], rtol=0, atol=0.02)


@pytest.mark.parametrize("name", ["flat", "flat_transposed", "flat_s2d", "flat_s2d_transposed"])
def test_layouts(folder, name):
    recorded = np.load(folder / "layouts.npz")
    recipe = MaskRCNN(
        resize="short_long",
        image_size=(4, 6),
        short_side_image_size=4,
        long_side_max_image_size=6,
        min_level=1,
        max_level=1,
        mean_rgb=0,
        stddev_rgb=1,
        merge_rows=True,
        layout="HWNC" if "transposed" in name else "NHWC",
        space_to_depth=2 if "s2d" in name else 1,
    )
    source = [{"image": image} for image in recorded["input"]]
    loader = jaxinput.Loader(source, recipe, global_batch_size=2, mode="predict", sharding=one_device())
    assert_array_equal(loader.batch_at(0)["images"], recorded[name])


class Records(list):
    """Blank images of the recorded sizes, under the recorded ids."""

    def __init__(self, records):
        blank = {"boxes": [[0, 0, 9, 9]], "classes": [1], "masks": [None]}
        super().__init__({"image": np.zeros((*size, 3), np.uint8), **blank} for _, *size in records)
        self.ids = [record[0] for record in records]

    def id_at(self, index):
        return self.ids[index]


def test_full_batches_of_each_orientation_are_the_references_and_no_image_is_lost(folder):
    stream = json.loads((folder / "stream.json").read_text())
    source, recipe = Records(stream["records"]), MaskRCNN(resize="short_long", **TINY_SIDES)
    for run in stream["upstream_buckets"]:
        size = run["batch_size"]
        loader = jaxinput.Loader(source, recipe, global_batch_size=size, mode="predict", sharding=one_device())
        batches = [loader.batch_at(step, local=True) for step in range(loader.num_steps)]
        ours = [batch["source_ids"][batch["valid"]].tolist() for batch in batches]
        assert sorted(id for ids in ours for id in ids) == sorted(source.ids)
        paddings = run["is_padding"] or [[False]] * len(run["source_ids"])
        assert all(ids in ours for ids, padding in zip(run["source_ids"], paddings, strict=True) if not any(padding))


def test_signatures(folder, subtests):
    stream = json.loads((folder / "stream.json").read_text())
    source = Records(stream["records"][:1])
    for number, case in enumerate(stream["signatures"]):
        with subtests.test(number=number):
            resize = case["resize"]
            sizes = {"square": {"image_size": 128}, "fit": {"image_size": (64, 128)}}.get(resize, TINY_SIDES)
            transposed = "HWCN" if resize in ("square", "fit") else "HWNC"
            recipe = MaskRCNN(
                resize=resize,
                layout=transposed if case["transpose"] and case["mode"] == "train" else "NHWC",
                space_to_depth=case["space_to_depth"] or 1,
                merge_rows=resize == "short_long",
                **sizes | TINY,
            )
            loader = jaxinput.Loader(source, recipe, global_batch_size=2, mode=case["mode"], sharding=one_device())
            ours = {key: f"{spec.dtype}{list(spec.shape)}" for key, spec in loader.element_spec.items()}
            expected = {}
            for part in case["outputs"] if isinstance(case["outputs"], list) else [case["outputs"]]:
                expected |= part if isinstance(part, dict) else {"images": part}
            expected["source_ids"] = "int32[2]"
            assert {key: ours[key] for key in expected} == expected
