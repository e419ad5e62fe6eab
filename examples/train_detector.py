"""Trains a small RetinaNet on any number of hosts, and scores it with COCO AP.

    python examples/train_detector.py
    python examples/train_detector.py --data train.json --eval-data val.json --image-size 512 --max-level 7
    jaxinput launch local -n 2 -- python examples/train_detector.py

Without --data it learns to find coloured shapes. Run the same command again, on any number of hosts, to carry on
from the latest checkpoint.
"""

import argparse
import functools
import itertools
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxinput
from jaxinput.checkpoints import Checkpoints
from jaxinput.evaluation import CocoEvaluator
from jaxinput.recipes import RetinaNet

Batch = dict[str, jax.Array]
State = dict[str, Any]


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs, *, size: int = 3, stride: int = 1) -> None:
        self.conv = nnx.Conv(inputs, outputs, (size, size), stride, rngs=rngs)
        self.norm = nnx.LayerNorm(outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.norm(self.conv(x)))


class Detector(nnx.Module):
    """A plain backbone, a feature pyramid, and one head for all its levels."""

    def __init__(self, recipe: RetinaNet, num_classes: int, width: int, rngs: nnx.Rngs) -> None:
        self.num_classes, self.num_levels = num_classes, len(recipe.anchors.level_shapes)
        per_cell = recipe.num_scales * len(recipe.aspect_ratios)
        self.stem = Block(3, width, rngs, size=4, stride=4)  # Gives level 2.
        self.stages = nnx.List([Block(width, width, rngs, stride=2) for _ in range(2, recipe.max_level)])
        self.head = Block(width, width, rngs)
        small, rare = nnx.initializers.normal(0.01), nnx.initializers.constant(-math.log(99))
        self.classes = nnx.Linear(width, per_cell * num_classes, kernel_init=small, bias_init=rare, rngs=rngs)
        self.boxes = nnx.Linear(width, per_cell * 4, kernel_init=small, rngs=rngs)

    def __call__(self, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Class logits [B, A, classes] and box offsets [B, A, 4], in the order of `recipe.anchors`."""
        levels = [self.stem(images)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        top_down = itertools.accumulate(
            reversed(levels[-self.num_levels :]), lambda coarse, fine: fine + coarse.repeat(2, 1).repeat(2, 2)
        )
        cells = joined([self.head(level) for level in top_down][::-1], self.head.conv.out_features)
        return joined([self.classes(cells)], self.num_classes), joined([self.boxes(cells)], 4)


def joined(levels: list[jax.Array], depth: int) -> jax.Array:
    """Grids [B, ..., k * depth], flattened and end to end as [B, N, depth]."""
    return jnp.concatenate([level.reshape(len(level), -1, depth) for level in levels], axis=1)


def detection_loss(model: Detector, recipe: RetinaNet, batch: Batch) -> jax.Array:
    logits, offsets = model(batch["images"])
    # A class target is the class - 1; or -1 for background, or -2 for an anchor to ignore.
    classes = joined([batch[f"cls_targets_{level}"] for level in recipe.anchors.level_shapes], 1)
    boxes = joined([batch[f"box_targets_{level}"] for level in recipe.anchors.level_shapes], 4)
    focal = optax.sigmoid_focal_loss(logits, jax.nn.one_hot(classes[..., 0], model.num_classes), alpha=0.25)
    huber = optax.huber_loss(offsets, boxes, delta=0.1) / 0.1
    positives = batch["mean_num_positives"].sum() + 1
    return (focal.sum(where=classes != -2) + huber.sum(where=classes >= 0)) / positives


def best_detections(logits: jax.Array, boxes: jax.Array, count: int = 100) -> tuple[jax.Array, ...]:
    """One image's boxes, scores and classes after non-maximum suppression. Class 0 marks an unused entry."""
    scores, best = jax.lax.top_k(nnx.sigmoid(logits).ravel(), min(4 * count, logits.size))
    boxes, classes = boxes[best // logits.shape[1]], best % logits.shape[1] + 1
    low, high = boxes[:, :2], boxes[:, 2:]
    shared = (jnp.minimum(high[:, None], high) - jnp.maximum(low[:, None], low)).clip(0).prod(-1)
    areas = (high - low).prod(-1)
    rivals = jnp.triu((shared > 0.5 * (areas[:, None] + areas - shared)) & (classes[:, None] == classes), 1)
    kept = jax.lax.fori_loop(0, len(scores), lambda n, kept: kept & ~(rivals[n] & kept[n]), scores > 0.05)
    scores, best = jax.lax.top_k(jnp.where(kept, scores, 0), min(count, len(scores)))
    return boxes[best], scores, jnp.where(kept, classes, 0)[best]


def evaluate(detect: Callable[[jax.Array], tuple[jax.Array, ...]], loader: jaxinput.Loader) -> dict[str, float]:
    """Scores every image exactly once, whatever the batch size and the number of hosts."""
    evaluator = CocoEvaluator(loader)
    for batch in loader:
        evaluator.add(batch, *detect(batch["images"]))
    return evaluator.scores()


def make_loader(args: argparse.Namespace, source: jaxinput.Source, mesh: Mesh, **options: Any) -> jaxinput.Loader:
    recipe = RetinaNet(
        image_size=args.image_size, max_level=args.max_level, anchor_scale=2.5, jitter_min=0.8, jitter_max=1.2
    )
    return jaxinput.Loader(source, recipe, global_batch_size=args.batch_size, sharding=mesh, **options)


def make_functions(args: argparse.Namespace, loader: jaxinput.Loader, mesh: Mesh) -> tuple[Any, Any, Any]:
    """The jitted functions that make the first state, take a training step, and detect objects."""
    by_row, replicated = NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())
    source, recipe = loader.source, cast(RetinaNet, loader.recipe)
    num_classes = max(source.class_names or source.instance_classes()[1].tolist())
    schedule = optax.warmup_cosine_decay_schedule(0, args.learning_rate, args.steps // 20, args.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(10), optax.adamw(schedule))

    def make_model() -> Detector:
        return Detector(recipe, num_classes, args.width, nnx.Rngs(args.seed))

    graph = nnx.graphdef(nnx.eval_shape(make_model))

    @jax.jit(out_shardings=replicated)
    def first_state() -> State:
        params = nnx.state(make_model())
        return {"params": params, "optimizer": optimizer.init(params)}

    @jax.jit(out_shardings=replicated, donate_argnums=0)
    def train_step(state: State, batch: Batch) -> tuple[State, jax.Array]:
        batch = loader.finish(batch)
        loss, grads = jax.value_and_grad(lambda p: detection_loss(nnx.merge(graph, p), recipe, batch))(state["params"])
        updates, moments = optimizer.update(grads, state["optimizer"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "optimizer": moments}, loss

    @jax.jit(out_shardings=by_row)
    def detect(params: nnx.State, images: jax.Array) -> tuple[jax.Array, ...]:
        logits, offsets = nnx.merge(graph, params)(images)
        return jax.vmap(best_detections)(logits, recipe.decode_boxes(offsets))

    return first_state, train_step, detect


def train(args: argparse.Namespace, source: jaxinput.Source, eval_source: jaxinput.Source | None) -> None:
    # The order of `jax.make_mesh`, which itself refuses several slices or GPU nodes.
    mesh = Mesh(mesh_utils.create_device_mesh((jax.device_count(),)), ("data",))
    loader = make_loader(args, source, mesh, seed=args.seed, max_steps=args.steps, compact=True)
    eval_loader = make_loader(args, eval_source, mesh, mode="eval") if eval_source else None
    first_state, train_step, detect = make_functions(args, loader, mesh)

    with Checkpoints(args.checkpoints, every=args.save_every) as checkpoints, iter(loader) as batches:
        state = checkpoints.restore(first_state.eval_shape(), batches)
        state = state if batches.step else first_state()
        log(f"starting at step {batches.step} of {args.steps}, on {jax.process_count()} host(s)")
        compiled_step = train_step.lower(state, loader.element_spec).compile()
        losses, waited, since = [], 0.0, time.perf_counter()
        while batches.step < args.steps:
            asked = time.perf_counter()
            batch = next(batches)
            waited += time.perf_counter() - asked
            state, loss = compiled_step(state, batch)
            losses.append(float(loss))  # This waits for the step, so `waited` is time that the devices stood idle.
            if batches.step % args.log_every == 0:
                seconds = time.perf_counter() - since
                speed = f"{len(losses) * args.batch_size / seconds:.0f} images/s"
                log(f"step {batches.step}: loss {np.mean(losses):.6f}, {speed}, {waited / seconds:.0%} input wait")
                losses, waited, since = [], 0.0, time.perf_counter()
            checkpoints.save(state, batches, force=batches.step == args.steps)
    if eval_loader:
        scores = evaluate(functools.partial(detect, state["params"]), eval_loader)
        log(f"{len(eval_loader.source)} held-out images: AP {scores['AP']:.4f}, AP50 {scores['AP50']:.4f}")


def open_data(args: argparse.Namespace, scratch: str) -> tuple[jaxinput.Source, jaxinput.Source | None]:
    if not args.data:  # Each host draws the same pictures into a folder of its own.
        os.environ["JAXINPUT_CACHE"] = scratch  # Their indexes go when they do.
        draw = functools.partial(jaxinput.write_shapes, image_sides=(128, 192), object_sides=(24, 80))
        args.data, args.eval_data = draw(f"{scratch}/train", 512, seed=0), draw(f"{scratch}/eval", 100, seed=1)
    source = jaxinput.open_source(args.data, images=args.images, split=args.split)
    if not (args.eval_data or args.eval_split):
        return source, None
    return source, jaxinput.open_source(
        args.eval_data or args.data,
        images=args.eval_images or (None if args.eval_data else args.images),
        split=args.eval_split,
        class_names=source.class_names or None,
    )


def log(message: str) -> None:
    if jax.process_index() == 0:
        print(message, flush=True)


def join_cluster() -> None:
    """Follows the variables that `jaxinput launch` sets."""
    if "JAXINPUT_NUM_PROCESSES" in os.environ:
        jax.distributed.initialize(
            num_processes=int(os.environ["JAXINPUT_NUM_PROCESSES"]),
            process_id=int(os.environ["JAXINPUT_PROCESS_ID"]),
            cluster_detection_method="deactivate",
        )
    elif os.environ.get("JAXINPUT_DISTRIBUTED") == "1":
        jax.distributed.initialize()


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for prefix, use in (("", "train on"), ("eval-", "score at the end")):
        parser.add_argument(f"--{prefix}data", help=f"the dataset to {use}, in any format that jaxinput reads")
        parser.add_argument(f"--{prefix}images", help="its folder of images, if that is not in a usual place")
        parser.add_argument(f"--{prefix}split", help="its split, if it has several")
    parser.add_argument("--checkpoints", help="a folder or gs:// URL that all hosts share (default: checkpoints)")
    for name, default, meaning in (
        ("steps", 600, "the length of the whole run"),
        ("batch-size", 16, "over all hosts"),
        ("image-size", 128, "a multiple of 2 ** max-level"),
        ("max-level", 5, "the pyramid's coarsest level"),
        ("width", 32, "the network's channels"),
        ("save-every", 200, "steps"),
        ("log-every", 50, "steps"),
    ):
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"{meaning} (default: {default})")
    parser.add_argument("--learning-rate", type=float, default=5e-3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(words)
    if args.eval_data and not args.data:
        parser.error("--eval-data needs --data")
    if not args.checkpoints and os.environ.get("JAXINPUT_DISTRIBUTED") == "1":
        parser.error("on a cluster, give --checkpoints a gs:// URL or a folder that all hosts share")
    args.checkpoints = args.checkpoints or "checkpoints"
    return args


def main() -> None:
    args = parse_arguments(sys.argv[1:])
    join_cluster()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            train(args, *open_data(args, scratch))
    except (jaxinput.ConfigError, jaxinput.DataError, jaxinput.StorageError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
