"""Trains a small semantic segmentation network, and scores it with mIoU at the images' original sizes.

    python examples/train_segmenter.py
    python examples/train_segmenter.py --data train.json --eval-data val.json --image-size 256 --steps 5000

Without --data it learns coloured shapes. For checkpoints and several hosts, see train_detector.py.
"""

import argparse
import functools
import os
import sys
import tempfile

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxinput
from jaxinput.evaluation import SegmentationEvaluator


class Segmenter(nnx.Module):
    """An encoder and a decoder with one skip connection. Its logits have half the image's resolution."""

    def __init__(self, num_classes: int, width: int, rngs: nnx.Rngs) -> None:
        self.stem = nnx.Conv(3, width, (4, 4), 2, rngs=rngs)
        self.down = nnx.Conv(width, width, (4, 4), 4, rngs=rngs)
        self.middle = nnx.Conv(width, width, (3, 3), rngs=rngs)
        self.head = nnx.Linear(width, num_classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        fine = nnx.relu(self.stem(images))
        coarse = nnx.relu(self.middle(nnx.relu(self.down(fine))))
        return self.head(fine + jax.image.resize(coarse, fine.shape, "bilinear"))


def pixel_loss(model: Segmenter, batch: dict[str, jax.Array]) -> jax.Array:
    logits, labels = model(batch["images"]), batch["label_maps"]
    logits = jax.image.resize(logits, (*labels.shape, logits.shape[-1]), "bilinear")
    counted = labels >= 0  # Padding and unlabelled pixels hold the recipe's ignore_value.
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.where(counted, labels, 0))
    return losses.sum(where=counted) / counted.sum().clip(1)


@nnx.jit
def train_step(model: Segmenter, optimizer: nnx.Optimizer, batch: dict[str, jax.Array]) -> jax.Array:
    loss, grads = nnx.value_and_grad(pixel_loss)(model, batch)
    optimizer.update(model, grads)
    return loss


def train(args: argparse.Namespace) -> dict[str, float]:
    source = jaxinput.open_source(args.data)
    eval_source = jaxinput.open_source(args.eval_data, class_names=source.class_names or None)
    if not (num_classes := args.num_classes or max(source.class_names, default=-1) + 1):
        sys.exit("error: The dataset does not name its classes. Give --num-classes.")
    recipe = jaxinput.recipes.Segmentation(
        image_size=args.image_size, num_classes=num_classes, ignore_value=-1, max_shapes=1
    )
    model = Segmenter(num_classes, args.width, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(optax.cosine_decay_schedule(1e-2, args.steps)), wrt=nnx.Param)
    for step, batch in enumerate(
        jaxinput.Loader(source, recipe, global_batch_size=args.batch_size, max_steps=args.steps)
    ):
        loss = train_step(model, optimizer, batch)
        if step % 50 == 0:
            print(f"step {step}: loss {loss:.4f}", flush=True)

    loader = jaxinput.Loader(eval_source, recipe, global_batch_size=args.batch_size, mode="eval")
    evaluator, predict = SegmentationEvaluator(loader), nnx.jit(Segmenter.__call__)
    for batch in loader:
        evaluator.add(batch, predict(model, batch["images"]))
    return evaluator.scores()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="a dataset with label maps or instance masks")
    parser.add_argument("--eval-data", help="the one to score at the end")
    for name, default in {"steps": 200, "batch-size": 16, "image-size": 96, "width": 16, "num-classes": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default or 'from the dataset'}")
    args = parser.parse_args()
    if bool(args.data) != bool(args.eval_data):
        parser.error("give both --data and --eval-data, or neither")
    with tempfile.TemporaryDirectory() as scratch:
        if not args.data:
            os.environ["JAXINPUT_CACHE"] = scratch  # The pictures' indexes go when they do.
            draw = functools.partial(jaxinput.write_shapes, image_sides=(128, 192), object_sides=(24, 80))
            args.data, args.eval_data = draw(f"{scratch}/train", 256, seed=0), draw(f"{scratch}/eval", 64, seed=1)
        try:
            scores = train(args)
        except (jaxinput.ConfigError, jaxinput.DataError, jaxinput.StorageError) as error:
            sys.exit(f"error: {error}")
    print(f"held-out images: mIoU {scores['mIoU']:.4f}, pixel accuracy {scores['pixel_accuracy']:.4f}")


if __name__ == "__main__":
    main()
