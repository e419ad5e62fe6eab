"""An iterator's saved state: a format version, where it is, and a fingerprint of what the stream depends on.

Settings are recorded only where they differ from their defaults, so a state stays valid when a later release
adds a setting. For the same reason, no default that shapes the stream may change.
"""

import dataclasses
import functools
import inspect
import json
import typing
from collections.abc import Mapping
from typing import Any

from jaxinput.counters import logger
from jaxinput.errors import ConfigError
from jaxinput.loading.builder import Builder
from jaxinput.loading.options import LoaderOptions
from jaxinput.loading.plan import MAX_STEPS, Plan
from jaxinput.recipes.base import Mode, Recipe
from jaxinput.settings import Channels, Settings, Size, height_width
from jaxinput.transforms.base import BatchStep, Transform

VERSION = 2
#: With `keep_position`, these may change.
_BATCH_SETTINGS = {"global_batch_size", "microbatches"}


class Identity:
    """Tells a loader's stream from all others, in a saved state and between hosts."""

    def __init__(self, builder: Builder, options: LoaderOptions) -> None:
        self._builder, self._options = builder, options
        # Now, before a user's transform has run and perhaps changed its own attributes.
        self._recipe = _describe_recipe(builder.recipe, options.mode)

    @functools.cached_property
    def fingerprint(self) -> dict[str, Any]:
        """Flat JSON."""
        source, plan, options = self._builder.source, self._builder.plan, self._options
        bucketed = len(plan.buckets) > 1
        settings = {
            "data": source.fingerprint,
            "records": len(source),
            "mixture": source.mixture or None,
            "mode": options.mode,
            "global_batch_size": plan.batch_size,
            "seed": plan.seed,
            "shuffle": False if plan.training and not plan.shuffle else None,
            "locality": plan.parts if plan.parts > 1 else None,
            "microbatches": plan.microbatches if plan.microbatches > 1 else None,
            "repeat_factor_threshold": options.repeat_factor_threshold if plan.training else None,
            "repeated_augmentation": plan.repeats if plan.repeats > 1 else None,
            "canvas_sizes": options.canvas_schedule or None,
            # Fewer records or fewer steps move the steps of every bucket but the first.
            "max_examples": options.max_examples if bucketed and not plan.training else None,
            "drop_remainder": (plan.drop_remainder and bucketed) or None,
        }
        return _as_json({name: value for name, value in settings.items() if value is not None} | self._recipe)

    def facts(self, builder: Builder, step: int) -> dict[str, Any]:
        """What all hosts must agree on before they build `step`, once the builder has its schemas."""
        settings, options = dict(self.fingerprint), self._options
        facts = {name: settings.pop(name) for name in ("data", "records", "mode", "global_batch_size", "seed")}
        fields = [schema.fields for schema in builder.schemas.values()]
        presentation = {name: getattr(builder.recipe, name, None) for name in sorted(builder.recipe.presentation)}
        return facts | {
            "settings": settings,
            "on_error": options.on_error,
            "step": step,
            "position": [builder.plan.examples_before(step), builder.plan.padded_epochs],
            "num_steps": builder.num_steps,
            "fields": [{key: (*each.shape, each.dtype.name) for key, each in one.items()} for one in fields],
            "delivery": _as_json([options.microbatches, options.as_numpy, presentation]),
        }

    def saved(self, plan: Plan, step: int) -> dict[str, Any]:
        return {
            "version": VERSION,
            "step": step,
            "position": plan.examples_before(step),
            "offset": plan.offset,
            "padded_epochs": plan.padded_epochs,
            "fingerprint": _as_json(self.fingerprint),
        }

    def restored(self, state: Any, *, strict: bool) -> tuple[Plan, int]:
        """The plan and the step with which a saved state continues, after checking that it belongs to this stream."""
        state, plan = _checked(state), self._builder.plan
        step, theirs, ours = state["step"], dict(state["fingerprint"]), self.fingerprint
        unchecked = False
        if state["version"] == 1:
            theirs, ours, unchecked = self._comparable_with_version_1(theirs)
        changed = [name for name in {**theirs, **ours} if theirs.get(name) != ours.get(name)]
        offset, resized = state["offset"], "global_batch_size" in changed
        if resized and self._options.keep_position:
            if len(plan.buckets) > 1:
                raise ConfigError(
                    f"The state was saved with global_batch_size={theirs.get('global_batch_size')}. Size buckets take "
                    "whole steps in turn, so their position cannot be kept with another. Restore that batch size, or "
                    "leave out keep_position and pass strict=False."
                )
            offset = state["position"] - step * plan.batch_size
            changed = [name for name in changed if name not in _BATCH_SETTINGS]
        elif resized or len(plan.buckets) > 1:
            offset = 0
        padded = state["padded_epochs"] and plan.training and len(plan.buckets) > 1 if step else plan.padded_epochs
        if (offset, padded) != (plan.offset, plan.padded_epochs):
            plan = dataclasses.replace(plan, offset=offset, padded_epochs=padded)
        if plan.position(step) < 0:
            raise _damaged(f"its offset is {offset} at step {step}")
        if not changed and len(plan.buckets) == 1:
            plan = self._after_padding(plan, step, state["position"])
        if changed:
            self._complain(changed, theirs, ours, plan, state, strict=strict)
        if unchecked:
            logger.warning("This state is of version 1, whose fingerprint of such data cannot be checked any more.")
        if padded != self._builder.plan.padded_epochs:
            how = "in which each epoch is padded" if padded else "in which epochs are not exact for size buckets"
            logger.warning("The run continues in the order in which it began, %s.", how)
        return plan, step

    def _after_padding(self, plan: Plan, step: int, position: int) -> Plan:
        """A run that ended on a padded step may be continued by a longer one, which has examples in those rows."""
        skipped = plan.examples_before(step) - position
        if skipped > 0 and self._options.keep_position:
            return dataclasses.replace(plan, offset=plan.offset - skipped)
        if skipped > 0:
            logger.warning(
                "The saved run ended on a padded step, so this longer one skips the %d examples that it has in those "
                "rows. Make the loader with keep_position=True to continue with the next example.",
                skipped,
            )
        return plan

    def _comparable_with_version_1(self, theirs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], bool]:
        """Both fingerprints without what version 1 recorded otherwise, and whether that includes the data."""
        recipe, ours = self._builder.recipe, dict(self.fingerprint)
        transforms = {f"step {each.name}": each for each in recipe.transforms(self._options.mode)}
        theirs = _as_json(_normalised(recipe, theirs))
        for name in transforms.keys() & theirs.keys() & ours.keys():
            if isinstance(theirs[name], Mapping) and isinstance(ours[name], Mapping):
                theirs[name] = _as_json(_normalised(transforms[name], theirs[name]))
                ours[name] = {key: value for key, value in ours[name].items() if key != "arguments"}
        if theirs.get("data") == ours["data"]:
            return theirs, ours, False
        data = self._builder.source.fingerprint_v1
        return theirs, ours | {"data": theirs.get("data") if data is None else data}, data is None

    def _complain(
        self,
        changed: list[str],
        theirs: Mapping[str, Any],
        ours: Mapping[str, Any],
        plan: Plan,
        state: Mapping[str, Any],
        *,
        strict: bool,
    ) -> None:
        step, effect, advice = state["step"], "", "Restore those, or pass"
        differences = "; ".join(
            f"{name} was {_shown(theirs, name)} and is now {_shown(ours, name)}" for name in changed
        )
        if "global_batch_size" in changed:
            if jump := plan.examples_before(step) - state["position"]:
                effect = f", which {'skips' if jump > 0 else 'repeats'} {abs(jump):,} examples"
            if len(plan.buckets) == 1 and set(changed) <= _BATCH_SETTINGS:
                advice = "Make the loader with keep_position=True to continue with the next example. Or pass"
        if strict:
            raise ConfigError(
                f"The iterator state is from another stream: {differences}. {advice} strict=False to continue at "
                f"step {step} with the new settings{effect}."
            )
        logger.warning("Continuing at step %d of another stream%s: %s.", step, effect, differences)


def _checked(state: Any) -> dict[str, Any]:
    """The state with all the keys of version 2."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ConfigError(f"This is not an iterator's state: {repr(state)[:80]}. Pass what get_state() returned.")
    if type(state["version"]) is not int or not 1 <= state["version"] <= VERSION:
        raise ConfigError(
            f"The iterator state has format version {state['version']!r}, and this release reads up to version "
            f"{VERSION}. Upgrade jaxinput."
        )
    state = dict(state)
    if type(state.get("step")) is not int or not 0 <= state["step"] < MAX_STEPS:
        raise _damaged(f"its step is {state.get('step')!r}")
    if not isinstance(state.get("fingerprint"), Mapping):
        raise _damaged("it has no fingerprint")
    if state["version"] == 1:
        size = state["fingerprint"].get("global_batch_size")
        state |= {"position": state["step"] * size if type(size) is int else 0, "offset": 0, "padded_epochs": False}
    for name, least in (("position", 0), ("offset", -(2**61))):
        if type(state.get(name)) is not int or not least <= state[name] < 2**61:
            raise _damaged(f"its {name} is {state.get(name)!r}")
    if type(state.get("padded_epochs")) is not bool:
        raise _damaged(f"its padded_epochs is {state.get('padded_epochs')!r}")
    return state


def _damaged(how: str) -> ConfigError:
    return ConfigError(f"The iterator state is damaged: {how}. Restore an earlier checkpoint.")


def _describe_recipe(recipe: Recipe, mode: Mode) -> dict[str, Any]:
    own = {each.name: each for each in recipe._own_transforms(mode)}
    transforms = [each for each in recipe.transforms(mode) if not isinstance(each, BatchStep)]
    settings = _normalised(recipe, recipe.changed_settings())
    described: dict[str, Any] = {"recipe": type(recipe).__name__}
    described |= {
        name: value for name, value in settings.items() if name not in recipe.presentation and value is not None
    }
    names = [each.name for each in transforms]
    for previous, each in zip([None, *names], transforms, strict=False):
        if each.name not in own or _describe_transform(each) != _describe_transform(own[each.name]):
            described[f"step {each.name}"] = {"after": previous, **_describe_transform(each)}
    kept = [name for name in names if name in own]
    if kept != [name for name in own if name in names]:
        described["the order of steps"] = kept
    for name, each in own.items():
        if name not in names and not isinstance(each, BatchStep):
            described[f"step {name}"] = "removed"
    return described


def _describe_transform(transform: Transform) -> dict[str, Any]:
    described = {"kind": type(transform).__name__, **_normalised(transform, transform.changed_settings())}
    arguments = {
        name: value for name, value in _arguments(getattr(transform, "function", None)).items() if _is_setting(value)
    }
    return _as_json(described | ({"arguments": arguments} if arguments else {}))


def _arguments(function: Any) -> dict[str, Any]:
    """What a user's function or object was configured with, as far as it shows."""
    if isinstance(function, functools.partial):
        return (
            _arguments(function.func) | {str(at): value for at, value in enumerate(function.args)} | function.keywords
        )
    if function is None or inspect.isroutine(function):
        return {}
    if (given := getattr(function, "_config_settings", None)) is not None:
        return given
    try:
        names = inspect.signature(type(function)).parameters
    except (TypeError, ValueError):
        return {}
    attributes = getattr(function, "__dict__", {})
    return {name: attributes[key] for name in names for key in (f"_{name}", name) if key in attributes}


def _is_setting(value: Any) -> bool:
    """Paths are left out, since they may differ between hosts and when the data moves, and so are long tables."""
    if isinstance(value, Mapping):
        return all(isinstance(key, str) for key in value) and _is_setting(list(value.values()))
    if isinstance(value, list | tuple):
        return len(value) <= 256 and all(map(_is_setting, value))
    if isinstance(value, str):
        return "/" not in value and len(value) <= 256
    return value is None or (isinstance(value, bool | int | float) and value == value)


def _normalised(owner: Settings, settings: Mapping[str, Any]) -> dict[str, Any]:
    """With one spelling for each size and each colour: 512 for (512, 512), and nothing for the default."""
    result, hints = dict(settings), _hints(typing.cast(type, type(owner)))
    for field in dataclasses.fields(owner):
        members = set(typing.get_args(hints.get(field.name)))
        for kind, spelled in ((Size, height_width), (Channels, _channels)):
            if result.get(field.name) is not None and members >= set(typing.get_args(kind)):
                value, default = result[field.name], field.default
                try:
                    value = spelled(tuple(value) if isinstance(value, list) else value)
                except (TypeError, ValueError):  # From a damaged state. It shows as a difference.
                    continue
                result[field.name] = value[0] if len(set(value)) == 1 else value
                if default not in (None, dataclasses.MISSING) and spelled(default) == value:
                    del result[field.name]
    return result


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind, include_extras=True)


def _channels(value: Any) -> tuple[float, ...]:
    return tuple(value) if isinstance(value, tuple) else (value,) * 3


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=lambda other: type(other).__name__))


def _shown(fingerprint: Mapping[str, Any], name: str) -> str:
    return repr(fingerprint[name]) if name in fingerprint else "the default"
