"""The views that a config or a command line can name."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxinput.errors import ConfigError
from jaxinput.settings import unknown_name
from jaxinput.source import Source
from jaxinput.sources.views import splitting
from jaxinput.user_source import as_source

KEYS = ("class_map", "filter", "shares", "subset", "split_seed")
_FILTER_KEYS = ("classes", "min_instances", "min_size")
_FOR_EVALUATION = ("val", "valid", "validation", "eval", "dev")


def viewed(open_data: Callable[..., Any], options: Mapping[str, Any], mode: str | None = None) -> Any:
    """`open_data(**options)`, with those of the `options` that are `KEYS` applied as views instead."""
    own = {key: options[key] for key in KEYS if options.get(key) is not None}
    subset, tests = _subset(own, mode), own.get("filter", {})
    if not isinstance(tests, Mapping):
        raise ConfigError(f"filter must be `key: value` pairs, such as {{min_instances: 1}}, not {tests!r:.80}.")
    for key in tests.keys() - _FILTER_KEYS:
        raise unknown_name("filter has no key", key, _FILTER_KEYS)
    source = open_data(**{key: value for key, value in options.items() if key not in KEYS})
    if not own:
        return source
    source = as_source(source)
    if subset is not None:
        source = Source.split(source, own["shares"], seed=own.get("split_seed", 0))[subset]
    if "class_map" in own:
        source = Source.map_classes(source, own["class_map"])
    return Source.filter(source, **tests) if tests else source


def _subset(own: Mapping[str, Any], mode: str | None) -> str | None:
    if "shares" not in own:
        for key in own.keys() & {"subset", "split_seed"}:
            raise ConfigError(f"{key} needs shares, such as train=0.8 and val=0.2. For a dataset's own, use split.")
        return None
    splitting.check_shares(shares := own["shares"])
    if "subset" in own:
        if not isinstance(own["subset"], str) or own["subset"] not in shares:
            raise unknown_name("The shares have no subset", own["subset"], shares)
        return own["subset"]
    usual = ("train",) if mode == "train" else _FOR_EVALUATION if mode else ()
    if len(names := [name for name in shares if name in usual]) == 1:
        return names[0]
    raise ConfigError(f"Name one of the shares as subset (--subset on the command line): {', '.join(shares)}.")
