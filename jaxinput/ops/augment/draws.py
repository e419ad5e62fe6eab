"""Every random draw of the augmentations, made from `Generator.random` alone.

That is the one method whose stream NumPy keeps from release to release, and checkpoints rest on it.
"""

import math
import statistics

import numpy as np

_NORMAL = statistics.NormalDist()


class Draws:
    """The distributions that the augmentations need."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._uniform = rng.random

    def chance(self, probability: float) -> bool:
        return self._uniform() < probability

    def sign(self) -> int:
        return 1 if self.chance(0.5) else -1

    def integer(self, low: int, high: int) -> int:
        """Uniform in `low..high`, both included."""
        return low + int(self._uniform() * (high - low + 1))

    def order(self, size: int) -> list[int]:
        """A permutation of `range(size)`."""
        return np.argsort(self._uniform(size), kind="stable").tolist()

    def uniform(self, low: float, high: float) -> float:
        return low + (high - low) * self._uniform()

    def normal(self) -> float:
        return _NORMAL.inv_cdf(self._positive())

    def dirichlet(self, alpha: float, size: int) -> list[float]:
        """`size` weights that sum to 1. Either of two weights follows Beta(alpha, alpha)."""
        logs = [self._log_gamma(alpha) for _ in range(size)]
        largest = max(logs)
        weights = [math.exp(value - largest) for value in logs]
        total = math.fsum(weights)
        return [weight / total for weight in weights]

    def _positive(self) -> float:
        return self._uniform() or 2.0**-54

    def _log_gamma(self, alpha: float) -> float:
        """The logarithm of a Gamma(alpha) draw, which itself underflows for a small alpha.

        Marsaglia and Tsang's method gives Gamma(alpha + 1), and a factor U ** (1 / alpha) takes the 1 off.
        """
        d = alpha + 2 / 3
        while True:
            x = self.normal()
            v = (1 + x / math.sqrt(9 * d)) ** 3
            if v > 0 and math.log(self._positive()) < x * x / 2 + d * (1 - v + math.log(v)):
                return math.log(d * v) + math.log(self._positive()) / alpha
