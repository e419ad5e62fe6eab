"""Reads presets and YAML files into plain settings. A file can name things; it can never import or run them."""

import codecs
import glob
import os
from pathlib import Path
from typing import Any

from jaxinput import yaml_text
from jaxinput.errors import MAX_CONFIG_BYTES, ConfigError
from jaxinput.settings import unknown_name

_MOST_BASES = 16
#: Keys whose relative paths start from the file's own folder.
_PATH_KEYS = ("data", "images")


def presets() -> dict[str, Path]:
    """The shipped configs by name. They lie inside an installed package, and beside it in a checkout."""
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_config(config: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings of a preset or a file, over those of the config that its key `base` names."""
    settings: dict[str, Any] = {}
    folder = Path()
    for _ in range(_MOST_BASES):
        path = _find(os.fspath(config), folder)
        own, folder = _read(path), path.parent
        config = own.pop("base", None)
        settings = own | settings
        if config is None:
            return settings
        if not isinstance(config, str):
            raise ConfigError(f"{path}: base must name a preset or a file, but it is {config!r}.")
    raise ConfigError(f"{path}: the chain of `base` files never ends. Does one name itself?")


def parse_yaml(text: str, where: object) -> Any:
    try:
        return yaml_text.parse(text, typed=True)
    except yaml_text.YamlError as error:
        line = f", line {error.line}" if error.line else ""
        raise ConfigError(f"{where}{line}: this is {error}") from None


def _find(name: str, folder: Path) -> Path:
    preset = presets().get(name.lower().replace("-", "_"))
    path = folder / os.path.expanduser(name)
    if preset:
        return preset
    if path.is_file():
        return path
    if path.suffix or os.sep in name:
        raise ConfigError(f"There is no config file {path}.")
    raise unknown_name("There is no preset or config file", name, presets())


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path} is past the limit of 1 MiB for a config. Is it the data? That goes after --data.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    settings = parse_yaml(text, path)
    if not isinstance(settings, dict) or not all(isinstance(key, str) for key in settings):
        raise ConfigError(f"{path} must hold `key: value` lines, such as `base: efficientdet_d0`.")
    for key in _PATH_KEYS:
        if key in settings:
            settings[key] = _beside(settings[key], path.parent)
    return settings


def _beside(value: Any, folder: Path) -> Any:
    """A relative path as seen from `folder`, if something is there. URLs and TFDS names stay."""
    if isinstance(value, list):
        return [_beside(item, folder) for item in value]
    if not isinstance(value, str) or "://" in value or os.path.isabs(value) or not value:
        return value
    found = os.path.exists(folder / value) or next(glob.iglob(value, root_dir=folder), None)
    return str(folder / value) if found else value
