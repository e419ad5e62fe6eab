"""An iterator's saved state: a format version, the step, and what the stream depends on.

Settings are recorded only where they differ from their defaults, so a state stays valid when a later release
adds a setting. For the same reason, no default that shapes the stream may change.
"""

import json
from collections.abc import Mapping
from typing import Any

from jaxinput.counters import logger
from jaxinput.errors import ConfigError
from jaxinput.recipes.base import Mode, Recipe
from jaxinput.source import Source
from jaxinput.transforms.base import BatchStep, Transform

VERSION = 1


def describe(source: Source, recipe: Recipe, mode: Mode, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The fingerprint of a stream, as flat JSON. `settings` are the loader's; None stands for a default."""
    own = {step.name: step for step in recipe._own_transforms(mode)}
    steps = [step for step in recipe.transforms(mode) if not isinstance(step, BatchStep)]
    fingerprint = {
        "data": source.fingerprint_v1 or source.fingerprint,
        "records": len(source),
        "mixture": source.mixture or None,
        "mode": mode,
        **settings,
        "recipe": type(recipe).__name__,
        **{name: value for name, value in recipe.changed_settings().items() if name not in recipe.presentation},
    }
    fingerprint = {name: value for name, value in fingerprint.items() if value is not None}
    names = [step.name for step in steps]
    for previous, step in zip([None, *names], steps, strict=False):
        if step.name not in own or _described(step) != _described(own[step.name]):
            fingerprint[f"step {step.name}"] = {"after": previous, **_described(step)}
    kept = [name for name in names if name in own]
    if kept != [name for name in own if name in names]:
        fingerprint["the order of steps"] = kept
    for name, step in own.items():
        if name not in names and not isinstance(step, BatchStep):
            fingerprint[f"step {name}"] = "removed"
    return json.loads(json.dumps(fingerprint, default=lambda value: type(value).__name__))


def _described(step: Transform) -> dict[str, Any]:
    settings = {"kind": type(step).__name__, **step.changed_settings()}
    return json.loads(json.dumps(settings, default=lambda value: type(value).__name__))


def saved(step: int, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    return {"version": VERSION, "step": step, "fingerprint": json.loads(json.dumps(fingerprint))}


def restored_step(state: Any, fingerprint: Mapping[str, Any], *, strict: bool) -> int:
    """The step of a saved state, after checking that it belongs to this stream."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ConfigError(f"This is not an iterator's state: {repr(state)[:80]}. Pass what get_state() returned.")
    if state["version"] != VERSION:
        raise ConfigError(
            f"The iterator state has format version {state['version']!r}, and this release reads version {VERSION}. "
            "Upgrade jaxinput."
        )
    step, theirs = state.get("step"), state.get("fingerprint")
    if type(step) is not int or not 0 <= step < 2**40:
        raise ConfigError(f"The iterator state is damaged: its step is {step!r}. Restore an earlier checkpoint.")
    if not isinstance(theirs, Mapping):
        raise ConfigError("The iterator state is damaged: it has no fingerprint. Restore an earlier checkpoint.")
    differences = "; ".join(
        f"{name} was {_shown(theirs, name)} and is now {_shown(fingerprint, name)}"
        for name in {**theirs, **fingerprint}
        if theirs.get(name) != fingerprint.get(name)
    )
    if differences and strict:
        raise ConfigError(
            f"The iterator state is from another stream: {differences}. Restore those, or pass strict=False to "
            f"continue at step {step} with the new ones."
        )
    if differences:
        logger.warning("Continuing at step %d of another stream: %s.", step, differences)
    return step


def _shown(fingerprint: Mapping[str, Any], name: str) -> str:
    return repr(fingerprint[name]) if name in fingerprint else "the default"
