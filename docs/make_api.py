"""Writes docs/api.md from the docstrings: `python docs/make_api.py`. A test fails while the page is out of date."""

import dataclasses
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
MODULES = ["", ".recipes", ".transforms", ".fields", ".normalizers", ".evaluation", ".checkpoints"]
_SECTION = re.compile(r"^(?:Args|Attributes):\n((?: {4}.*\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^ {4}([*\w, ]+): (.*(?:\n {8}.*)*)", re.MULTILINE)
#: Every recipe or transform has these, so they stand once, under the class that brings them.
_EVERYWHERE = {"name", "until_step"}


def page() -> str:
    lines = ["# API reference", "", "Made from the docstrings by `python docs/make_api.py`.", ""]
    lines += ["Every transform also takes `name` and `until_step`; see [Transforms](transforms.md).", ""]
    for module in (importlib.import_module("jaxinput" + name) for name in MODULES):
        lines += [f"## {module.__name__.rpartition('.')[2]}", ""]
        for name in sorted(module.__all__):
            thing = getattr(module, name)
            if inspect.isclass(thing) or inspect.isfunction(thing):
                lines += _described(f"{module.__name__}.{name}", thing)
    return "\n".join(lines).rstrip() + "\n"


def summary(thing: Any) -> str:
    """The first paragraph of its own docstring. A dataclass without one is given its signature, which is none."""
    text = _SECTION.sub("", inspect.cleandoc(thing.__doc__ or ""))
    return "" if text.startswith(f"{thing.__name__}(") else _one_line(text.strip().split("\n\n")[0])


def _described(path: str, thing: Any) -> Iterator[str]:
    yield from (f"### `{path}`", "", summary(thing), "")
    if rows := [f"| `{name}` | {default} | {text} |" for name, default, text in _settings(thing)]:
        yield from ("| Setting | Default | |", "|---|---|---|", *rows, "")
    if inspect.isclass(thing) and (members := list(_members(thing))):
        yield from (*members, "")


def _settings(thing: Any) -> Iterator[tuple[str, str, str]]:
    """With the inherited ones, each described by the nearest class that does."""
    if inspect.isclass(thing) and issubclass(thing, BaseException | tuple):
        return
    texts: dict[str, str] = {}
    for owner in reversed(getattr(thing, "__mro__", [thing])):
        for section in _SECTION.findall(inspect.cleandoc(owner.__doc__ or "")):
            for names, text in _ENTRY.findall(section):
                texts |= dict.fromkeys(re.findall(r"\w+", names), _one_line(text).replace("|", "\\|"))
    for each in inspect.signature(thing.__init__ if inspect.isclass(thing) else thing).parameters.values():
        common = dataclasses.is_dataclass(thing) and each.name in _EVERYWHERE
        if each.name not in ("self", "args", "kwargs") and not each.name.startswith("_") and not common:
            yield each.name, "" if each.default is each.empty else f"`{each.default!r}`", texts.get(each.name, "")


def _members(kind: type) -> Iterator[str]:
    """Its documented methods and properties, but for those that another public class lists."""
    listed = set(getattr(kind, "__dataclass_fields__", ()))
    for owner in kind.__mro__:
        if not owner.__module__.startswith("jaxinput") or (owner is not kind and _is_public(owner)):
            break
        for name, member in vars(owner).items():
            function = getattr(member, "fget", None) or getattr(member, "func", None) or getattr(owner, name, None)
            if inspect.isfunction(function) and not name.startswith("_") and name not in listed and function.__doc__:
                listed.add(name)
                names = [each for each in inspect.signature(function).parameters if each != "self"]
                call = f"({', '.join(names)})" if inspect.isfunction(getattr(owner, name)) else ""
                yield f"- `{name}{call}`: {summary(function)}"


def _is_public(kind: type) -> bool:
    modules = (importlib.import_module("jaxinput" + name) for name in MODULES)
    return any(kind.__name__ in module.__all__ and getattr(module, kind.__name__) is kind for module in modules)


def _one_line(text: str) -> str:
    return " ".join(text.split())


if __name__ == "__main__":
    PAGE.write_text(page())
