"""AutoAugment, RandAugment and AugMix: three ways to pick operations and put them together."""

from collections.abc import Sequence

import numpy as np

from jaxinput.ops.augment import colour, operations
from jaxinput.ops.augment.draws import Draws
from jaxinput.ops.augment.operations import Scene, Step
from jaxinput.ops.augment.tables import RAND_AUGMENT_OPERATIONS, SubPolicy


def auto_augment(scene: Scene, policy: Sequence[SubPolicy], draws: Draws) -> Scene:
    """Runs one of the sub-policies."""
    for step, sign in _pick(policy, draws):
        scene = operations.apply(scene, step, sign, draws)
    return scene


def rand_augment(scene: Scene, draws: Draws, *, num_layers: int, magnitude: float) -> Scene:
    """Applies `num_layers` operations, picked uniformly, at the level `magnitude`."""
    policy = [(Step(name, 1.0, magnitude),) for name in RAND_AUGMENT_OPERATIONS]
    for _ in range(num_layers):
        scene = auto_augment(scene, policy, draws)
    return scene


def aug_mix(
    scene: Scene, policy: Sequence[SubPolicy], draws: Draws, *, width: int, depth: int, alpha: float
) -> np.ndarray:
    """Mixes the image with `width` chains, each `depth` runs of one sub-policy (1 to 3 runs if `depth < 1`).

    Moves of the whole image are left out, because no box would fit a mix of differently moved pictures.
    """
    steps = [(step, sign) for step, sign in _pick(policy, draws) if step.name not in operations.MOVES]
    weights, share = draws.dirichlet(alpha, width), draws.dirichlet(alpha, 2)[0]
    chains = []
    for _ in range(width):
        chain = scene
        for step, sign in steps * (depth if depth > 0 else draws.integer(1, 3)):
            chain = operations.apply(chain, step, sign, draws)
        chains.append(chain.image)
    return colour.mix(scene.image, chains, weights, share)


def _pick(policy: Sequence[SubPolicy], draws: Draws) -> list[tuple[Step, int]]:
    """One sub-policy, with a sign for each of its steps."""
    return [(step, draws.sign()) for step in policy[draws.integer(0, len(policy) - 1)]]
