"""From a preset or a YAML file, with overrides, to a recipe and a loader."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxinput import normalizers, recipes, transforms
from jaxinput.config_files import read_config
from jaxinput.errors import ConfigError
from jaxinput.loading.loader import Loader
from jaxinput.recipes.base import MODES, Mode, PlainList, Recipe
from jaxinput.settings import convert, unknown_name
from jaxinput.sources.opening import open_source
from jaxinput.sources.views import options as views
from jaxinput.transforms.base import Transform

_LOADER_KEYS = [name for name, p in inspect.signature(Loader).parameters.items() if p.kind is p.KEYWORD_ONLY]
_SOURCE_KEYS = ["images", "split", "format", *views.KEYS]
_OWN_KEYS = ["base", "recipe", "transforms", "insert", "remove", "data", "source_options"]
_NO_RECIPES = {"Buckets", "Detector", "Recipe"}
_NO_TRANSFORMS = {"Albumentations", "Apply", "BatchStep", "Combine", "Geometric", "Map", "RandomMap", "Views", "Warp"}


class Config(NamedTuple):
    """A config's settings, sorted by who takes them."""

    recipe: Recipe
    loader_options: dict[str, Any]
    data: Any
    source_options: dict[str, Any]

    def open_source(self) -> Any:
        return views.viewed(self._open_data, self.source_options, self.loader_options.get("mode", "train"))

    def _open_data(self, **options: Any) -> Any:
        if self.data is None:
            raise ConfigError("No data was given. Pass data=PATH, or --data PATH on the command line.")
        paths = self.data if isinstance(self.data, list | tuple) and self.data else [self.data]
        if isinstance(paths[0], str | os.PathLike) or type(self.data).__module__.startswith("tensorflow_datasets"):
            return open_source(self.data, **options)
        if options:
            raise ConfigError(f"data= is a source already, so {', '.join(options)} cannot apply to it.")
        return self.data


def load(
    config: str | os.PathLike[str], *, custom_transforms: Mapping[str, Any] | None = None, **overrides: Any
) -> Loader:
    """A `Loader` from the name of a preset or the path of a YAML file.

    Args:
        config: Such as "efficientdet_d1" or "my_detector.yaml".
        custom_transforms: Further names for the file's `transforms` lists: classes, or functions of an example.
        **overrides: Anything that the file could say: `data` (a path or a source), `images`, `split`, `format`,
            `source_options`, the views' `class_map`, `filter`, `shares`, `subset` and `split_seed`, the recipe's
            settings, and `Loader`'s keyword arguments.
    """
    resolved = resolve(config, overrides, custom_transforms)
    if "global_batch_size" not in resolved.loader_options:
        raise ConfigError("No batch size was given. Pass global_batch_size=, or put it in the config file.")
    return Loader(resolved.open_source(), resolved.recipe, **resolved.loader_options)


def resolve(
    config: str | os.PathLike[str],
    overrides: Mapping[str, Any],
    custom_transforms: Mapping[str, Any] | None = None,
) -> Config:
    settings = read_config(config) | dict(overrides)
    try:
        loader_options = {key: settings.pop(key) for key in _LOADER_KEYS if key in settings}
        source_options = {key: settings.pop(key) for key in _SOURCE_KEYS if key in settings}
        source_options |= _mapping(settings.pop("source_options", None), "source_options")
        data, lists = settings.pop("data", None), _mapping(settings.pop("transforms", None), "transforms")
        inserted, removed = (_list(settings.pop(key, None), key) for key in ("insert", "remove"))
        recipe = _recipe(settings.pop("recipe", None), settings, spelled=bool(lists))
        mode = loader_options.get("mode", "train")
        lists = {"predict": lists["eval"], **lists} if "eval" in lists else lists
        if isinstance(recipe, PlainList) and lists.keys() <= set(MODES) and mode in MODES and mode not in lists:
            raise ConfigError(f"`transforms` has no list for {mode} mode. Add one, or name a recipe to fall back on.")
        recipe = _spelled(recipe, lists, custom_transforms or {})
        for entry in inserted:
            recipe = _inserted(recipe, _mapping(entry, "An entry of insert"), custom_transforms or {})
        for name in removed:
            recipe = recipe.remove(convert(name, str, "remove"))
        return Config(recipe, loader_options, data, source_options)
    except ConfigError as error:
        raise ConfigError(f"{os.fspath(config)}: {error}") from None


def _recipe(name: Any, settings: Mapping[str, Any], *, spelled: bool) -> Recipe:
    if name is None and not spelled:
        raise ConfigError("The config names no recipe. Add `recipe: EfficientDet`, say, or `base: efficientdet_d0`.")
    names = [other for other in dir(recipes) if other[0].isupper() and other not in _NO_RECIPES]
    kind = PlainList if name is None else getattr(recipes, _pick("There is no recipe", name, names))
    known = [field.name for field in dataclasses.fields(kind) if field.repr]
    for key in settings:
        if key not in known:
            choices = known + _LOADER_KEYS + _SOURCE_KEYS + _OWN_KEYS
            raise unknown_name("There is no setting", key, choices, kind.spellings)
    return kind(**settings)


def _spelled(recipe: Recipe, lists: Mapping[str, Any], custom: Mapping[str, Any]) -> Recipe:
    """The recipe with the lists that the config spells out."""
    for mode, entries in lists.items():
        if mode not in MODES:
            raise unknown_name("`transforms` has a list for the unknown mode", mode, MODES)
        steps = [_transform(entry, custom) for entry in _list(entries, f"transforms.{mode}")]
        recipe = recipe.with_transforms(steps, modes=convert(mode, Mode, "mode"))
    return recipe


def _inserted(recipe: Recipe, entry: Mapping[str, Any], custom: Mapping[str, Any]) -> Recipe:
    types = {"before": str, "after": str, "modes": str | tuple[str, ...], "name": str, "until_step": int}
    for key in entry.keys() - {"transform", *types}:
        raise unknown_name("An entry of insert has no key", key, ["transform", *types])
    place = {key: convert(entry[key], kind, key) for key, kind in types.items() if key in entry}
    return recipe.insert(_transform(entry.get("transform"), custom), **place)


def _transform(entry: Any, custom: Mapping[str, Any]) -> Any:
    """One entry of a list: a name, or a name with its settings."""
    if not isinstance(entry, str) and not (isinstance(entry, dict) and len(entry) == 1):
        raise ConfigError(
            f"{entry!r} is not a transform. Write `- Name` or `- Name: {{setting: value}}`; settings on lines of their "
            "own are indented further than the name."
        )
    name, settings = (entry, None) if isinstance(entry, str) else next(iter(entry.items()))
    settings = _mapping(settings, f"The settings of {name}")
    homes = {other: module for module in (transforms, normalizers) for other in module.__all__ if other[0].isupper()}
    name = _pick("There is no transform", name, [*custom, *sorted(homes.keys() - _NO_TRANSFORMS)])
    kind = custom[name] if name in custom else getattr(homes[name], name)
    try:
        if isinstance(kind, type):
            step = kind(**settings)
            if not isinstance(step, Transform) and hasattr(step, "__dict__"):
                vars(step)["_config_settings"] = settings  # For an iterator's fingerprint.
        elif settings:
            inspect.signature(kind).bind_partial(None, **settings)
            step = functools.partial(kind, **settings)
        else:
            step = kind
    except TypeError as error:
        raise ConfigError(f"The settings of {name} do not fit it: {error}.") from None
    return step if isinstance(step, Transform) else transforms.Apply(step, name=name)


def _pick(complaint: str, name: Any, names: list[str]) -> str:
    """The one of `names` that `name` spells, in CamelCase or snake_case."""
    for other in names:
        if other.replace("_", "").lower() == str(name).replace("_", "").replace("-", "").lower():
            return other
    raise unknown_name(complaint, name, names)


def _mapping(value: Any, label: str) -> dict[str, Any]:
    if value is not None and not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise ConfigError(f"{label} must be `key: value` pairs, not {value!r}.")
    return dict(value or {})


def _list(value: Any, label: str) -> list[Any]:
    if value is not None and not isinstance(value, list | tuple):
        raise ConfigError(f"{label} must be a list, not {value!r}.")
    return list(value or ())
