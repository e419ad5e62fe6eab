"""ImageNet's training work in four loaders: a random resized crop to 224, a flip and normalising. See README.md.

Each runs in its own environment, and so imports its library only when it is chosen.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np
from rounds import BATCH_SIZE, CLASS_FOLDERS, CORES, NextBatch, keep_freed_memory, serve

SIDE, AREAS, ASPECTS, PREFETCH = 224, (0.08, 1.0), (3 / 4, 4 / 3), 2
MEAN, STD = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])


def labelled_files(records: Path) -> tuple[list[str], list[int]]:
    files = sorted((records / CLASS_FOLDERS).glob("*/*.jpg"))
    return [str(file) for file in files], [int(file.parent.name.removeprefix("class")) for file in files]


def tf_data(records: Path) -> NextBatch:
    os.environ.update(CUDA_VISIBLE_DEVICES="", NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="2")
    import tensorflow as tf

    def prepare(path: Any, label: Any) -> Any:
        jpeg = tf.io.read_file(path)
        corner, extent, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(jpeg),
            tf.zeros([0, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=ASPECTS,
            area_range=AREAS,
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.image.decode_and_crop_jpeg(jpeg, tf.concat([corner[:2], extent[:2]], 0), channels=3)
        image = tf.image.random_flip_left_right(tf.image.resize(image, [SIDE, SIDE]))
        # Broadcasting along whole rows is several times faster than along three channels.
        rows = (tf.reshape(image, [SIDE, -1]) - np.tile(MEAN, SIDE)) * np.tile(1 / STD, SIDE)
        return tf.reshape(rows, [SIDE, SIDE, 3]), label

    options = tf.data.Options()
    options.deterministic = False
    options.experimental_optimization.inject_prefetch = False
    options.threading.private_threadpool_size = CORES
    options.threading.max_intra_op_parallelism = 1
    dataset = tf.data.Dataset.from_tensor_slices(labelled_files(records)).repeat().shuffle(64, seed=0)
    dataset = dataset.map(prepare, num_parallel_calls=CORES).batch(BATCH_SIZE, drop_remainder=True)
    return iter(dataset.prefetch(PREFETCH).with_options(options)).get_next


def dali(records: Path) -> NextBatch:
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH_SIZE, num_threads=CORES, device_id=None, prefetch_queue_depth=PREFETCH, seed=0)
    def graph() -> Any:
        jpeg, label = fn.readers.file(file_root=str(records / CLASS_FOLDERS), random_shuffle=True, initial_fill=64)
        image = fn.decoders.image_random_crop(jpeg, random_area=AREAS, random_aspect_ratio=ASPECTS)
        image = fn.resize(image, size=(SIDE, SIDE), antialias=False)
        colours = {"mean": MEAN.tolist(), "std": STD.tolist()}
        return fn.crop_mirror_normalize(image, mirror=fn.random.coin_flip(), output_layout="HWC", **colours), label

    return graph().run


def torchvision(records: Path) -> NextBatch:
    import torch
    from torchvision import datasets, io
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    steps = [v2.RandomResizedCrop(SIDE, AREAS, ASPECTS), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32)]
    transform = v2.Compose([*steps, v2.Normalize(MEAN.tolist(), STD.tolist(), inplace=True)])
    dataset = datasets.ImageFolder(records / CLASS_FOLDERS, transform, loader=lambda path: io.decode_image(path, "RGB"))
    order = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**9)  # No pause between epochs.
    settings = {"num_workers": CORES, "prefetch_factor": PREFETCH}
    return iter(torch.utils.data.DataLoader(dataset, BATCH_SIZE, sampler=order, **settings)).__next__


def grain_opencv(records: Path) -> NextBatch:
    os.environ["JAX_PLATFORMS"] = "cpu"
    import cv2
    import grain

    cv2.setNumThreads(1)
    scale, bias = np.tile(1 / STD, SIDE), np.tile(-MEAN / STD, SIDE)

    def prepare(record: tuple[str, int], rng: np.random.Generator) -> Any:
        image = cv2.imdecode(np.fromfile(record[0], np.uint8), cv2.IMREAD_COLOR_RGB)
        for _ in range(10):
            area, aspect = image.size / 3 * rng.uniform(*AREAS), np.exp(rng.uniform(*np.log(ASPECTS)))
            height, width = round((area / aspect) ** 0.5), round((area * aspect) ** 0.5)
            if height <= image.shape[0] and width <= image.shape[1]:
                top, left = rng.integers(image.shape[0] - height + 1), rng.integers(image.shape[1] - width + 1)
                image = image[top : top + height, left : left + width]
                break
        image = cv2.resize(image, (SIDE, SIDE))
        rows = (cv2.flip(image, 1) if rng.random() < 0.5 else image).reshape(SIDE, -1) * scale
        rows += bias
        return rows.reshape(SIDE, SIDE, 3), record[1]

    source = grain.MapDataset.source(list(zip(*labelled_files(records), strict=True)))
    batches = source.seed(0).shuffle().repeat().random_map(prepare).batch(BATCH_SIZE)
    return iter(batches.to_iter_dataset(grain.ReadOptions(CORES, CORES * PREFETCH))).__next__


if __name__ == "__main__":
    keep_freed_memory()
    pipelines = {each.__name__: each for each in (tf_data, dali, torchvision, grain_opencv)}
    serve(pipelines, buffered_batches=CORES * PREFETCH)
