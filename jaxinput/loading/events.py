"""Structured events at the boundaries of runs, epochs and evaluations.

Each is an INFO record of the logger "jaxinput.events", with its name in `record.event` and a dict in
`record.fields`. Counts are global, so every host logs the same.
"""

import logging

from jaxinput.loading.plan import Plan

logger = logging.getLogger("jaxinput.events")


class Events:
    """The events of one stretch of iteration, which begins when this is made."""

    def __init__(self, plan: Plan, mode: str, step: int) -> None:
        self._plan, self._kind = plan, "run" if mode == "train" else mode
        self._epoch: int | None = None  # The one that has started and not stopped.
        self._log(f"{self._kind}_start", step, plan.examples_before(step))

    def delivered(self, step: int) -> None:
        if not self._plan.shuffle:
            return
        size = self._plan.epoch_size
        first, end = self._plan.examples_before(step), self._plan.examples_before(step + 1)
        for epoch in range(first // size, (end - 1) // size + 1):
            if epoch != self._epoch:
                self._epoch = epoch
                self._log("epoch_start", step, max(epoch * size, first), epoch=epoch)
            if (epoch + 1) * size <= end:
                self._log("epoch_stop", step + 1, (epoch + 1) * size, epoch=epoch)

    def stopped(self, step: int, status: str) -> None:
        self._log(f"{self._kind}_stop", step, self._plan.examples_before(step), status=status)

    def _log(self, event: str, step: int, examples: int, **more: object) -> None:
        plan = self._plan
        fields = {
            "step": step,
            "examples": examples,
            "epoch_size": plan.epoch_size,
            "global_batch_size": plan.batch_size,
            "seed": plan.seed,
            **more,
        }
        logger.info("%s %s", event, fields, extra={"event": event, "fields": fields})
