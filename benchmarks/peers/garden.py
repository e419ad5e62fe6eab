"""TF Model Garden's RetinaNet and Mask R-CNN training parsers. See README.md."""

import os
from collections.abc import Callable
from pathlib import Path

os.environ.update(CUDA_VISIBLE_DEVICES="", NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="2")

import tensorflow as tf
from official.vision.dataloaders import maskrcnn_input, retinanet_input
from official.vision.dataloaders.tf_example_decoder import TfExampleDecoder
from rounds import BATCH_SIZE, BOX_RECORDS, CORES, MASK_RECORDS, NextBatch, keep_freed_memory, serve

PREFETCH = 1


def start(path: Path, decoder: TfExampleDecoder, parse: Callable) -> NextBatch:
    def prepare(record: tf.Tensor) -> tuple[tf.Tensor, dict]:
        image, labels = parse(decoder.decode(record))
        del labels["anchor_boxes"]  # A constant that jaxinput does not copy into each row either.
        return image, labels

    options = tf.data.Options()
    options.deterministic = False
    options.experimental_optimization.inject_prefetch = False
    options.threading.private_threadpool_size = CORES
    options.threading.max_intra_op_parallelism = 1
    dataset = (
        tf.data.TFRecordDataset(str(path))
        .repeat()
        .shuffle(64, seed=0)
        .map(prepare, num_parallel_calls=CORES)
        .batch(BATCH_SIZE, drop_remainder=True)
        .prefetch(PREFETCH)
        .with_options(options)
    )
    return iter(dataset).get_next


def d0(records: Path) -> NextBatch:
    parser = retinanet_input.Parser(
        output_size=[512, 512],
        min_level=3,
        max_level=7,
        num_scales=3,
        aspect_ratios=[1.0, 2.0, 0.5],
        anchor_size=4.0,
        aug_rand_hflip=True,
        aug_scale_min=0.1,
        aug_scale_max=2.0,
        dtype="float32",
    )
    return start(records / BOX_RECORDS, TfExampleDecoder(), parser.parse_fn(is_training=True))


def mask_rcnn(records: Path) -> NextBatch:
    parser = maskrcnn_input.Parser(
        output_size=[1024, 1024],
        min_level=2,
        max_level=6,
        num_scales=1,
        aspect_ratios=[1.0, 2.0, 0.5],
        anchor_size=8.0,
        aug_rand_hflip=True,
        include_mask=True,
        mask_crop_size=112,
        dtype="float32",
    )
    return start(records / MASK_RECORDS, TfExampleDecoder(include_mask=True), parser.parse_fn(is_training=True))


if __name__ == "__main__":
    keep_freed_memory()
    serve({"d0": d0, "mask_rcnn": mask_rcnn}, buffered_batches=PREFETCH + 1)
