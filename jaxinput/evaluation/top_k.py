"""Top-k accuracy."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxinput.errors import ConfigError, DataError
from jaxinput.evaluation.passes import Pass, own_rows
from jaxinput.loading.loader import Loader
from jaxinput.loading.originals import on_host
from jaxinput.transforms.base import Batch

_NEVER = 2**31


class ClassificationEvaluator(Pass):
    """Scores the logits of one pass over `loader`, which is in "eval" mode. Every host must make the same calls.

    Args:
        top_k: The numbers of best classes that are to hold the label.
    """

    def __init__(self, loader: Loader, *, top_k: Sequence[int] = (1, 5)) -> None:
        super().__init__(loader)
        self._top_k = (top_k,) if isinstance(top_k, int) else tuple(top_k)
        if not self._top_k or not all(isinstance(k, int | np.integer) and k > 0 for k in self._top_k):
            raise ConfigError(f"top_k={top_k!r} is not valid. Give whole numbers from 1, such as (1, 5).")

    def add(self, batch: Batch, logits: Any) -> None:
        """Takes [B, classes] scores. Of equal ones the lower class wins, as in `argmax`. A row with a NaN is wrong."""
        self._add(batch, lambda: self._ranks(batch, logits))

    def scores(self) -> dict[str, float]:
        """`top1`, `top5`, ...: the shares of the images added; and `mean_class_accuracy`, top-1 averaged by class."""
        labels, ranks = np.array(self._summaries()).T
        by_class = [np.mean(ranks[labels == label] == 0) for label in np.unique(labels)]
        shares = {f"top{k}": float(np.mean(ranks < k)) for k in self._top_k}
        return {**shares, "mean_class_accuracy": float(np.mean(by_class))}

    def _ranks(self, batch: Batch, logits: Any) -> Iterator[tuple[int, list[int]]]:
        if "labels" not in batch or (labels := on_host(batch["labels"])).ndim != 1:
            raise ConfigError("ClassificationEvaluator needs a batch with `labels`, one class for each row.")
        if np.ndim(logits) != 2:
            raise ValueError(f"logits must be [B, classes], not {list(np.shape(logits))}.")
        for row in np.flatnonzero(on_host(batch["valid"]) & ((labels < 0) | (labels >= np.shape(logits)[1]))).tolist():
            where = self._loader.source.locate(int(on_host(batch["index"])[row]))
            raise DataError(f"The label is {labels[row]}, but the logits have {np.shape(logits)[1]} classes.", where)
        for row, record, scores in own_rows(batch, logits, "logits"):
            label, scores = int(labels[row]), scores.astype(np.float64)
            ahead = np.count_nonzero(scores > scores[label]) + np.count_nonzero(scores[:label] == scores[label])
            yield record, [label, _NEVER if np.isnan(scores).any() else int(ahead)]
