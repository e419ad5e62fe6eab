"""The records that pass a test. One that cannot be read passes, so that it fails or is skipped at its step."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxinput.counters import logger
from jaxinput.errors import ConfigError
from jaxinput.example import Example
from jaxinput.settings import Natural, convert
from jaxinput.source import Source
from jaxinput.sources.views import classes as class_views
from jaxinput.sources.views.selection import Selection


def filtered(
    source: Source,
    function: Callable[[Example], Any] | None,
    classes: Any,
    min_instances: int | None,
    min_size: int | None,
) -> Source:
    if function is not None and not callable(function):
        raise ConfigError(f"filter takes a function of an example, not {function!r:.80}. Name classes as classes=.")
    if function is None and classes is None and min_instances is None and min_size is None:
        raise ConfigError("filter needs a function of an example, classes=, min_instances= or min_size=.")
    view = source
    if classes is not None or min_instances is not None:
        least = None if min_instances is None else convert(min_instances, Natural, "min_instances")
        view = Selection(view, _has_instances(view, classes, least))
    if min_size is not None:
        least, sizes = convert(min_size, Natural, "min_size"), view.image_sizes()
        shorter = np.minimum(sizes[:, 0], sizes[:, 1])
        view = Selection(view, (shorter >= least) | (shorter == 0))
    if function is not None:
        view = Selection(view, np.array(view._scan(lambda example: _verdict(function, example), True), bool))
    if len(source) and not len(view):
        logger.warning("None of the %d records passes the filter.", len(source))
    return view


def _has_instances(source: Source, classes: Any, least: int | None) -> np.ndarray:
    if least is not None and "boxes" not in source.fields:
        raise ConfigError(
            f"min_instances counts boxes, but the examples have only: {', '.join(sorted(source.fields))}."
        )
    if classes is None:
        counts = source.instance_counts()
        return (counts >= least) | (counts < 0)
    names = [classes] if isinstance(classes, str) or not np.iterable(classes) else classes
    wanted = [number for name in names for number in class_views.ids_named(source, name)]
    if class_views.class_key(source) == "label_map":
        return np.array(source._scan(lambda example: bool(np.isin(example["label_map"], wanted).any()), True), bool)
    if least is not None:
        counts = class_views.usable_counts(source, wanted)
        return (counts >= least) | (counts < 0)
    return class_views.records_with(source, wanted)


def _verdict(function: Callable[[Example], Any], example: Example) -> bool:
    verdict = function(example)
    if verdict is None or np.ndim(verdict):
        raise ConfigError(f"filter's function returned {verdict!r:.80}. It must return True or False.")
    return bool(verdict)
