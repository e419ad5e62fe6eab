"""HTML in which a string is text unless it was made here, so that no name from a dataset can become markup."""

import html
import re
from collections.abc import Iterable
from typing import Any

# Control characters and the surrogates that stand for undecodable bytes in file names.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_VOID = ("img", "input", "meta")


class Markup(str):
    """A string that is HTML already."""


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """An element. Children may be nested in iterables, and None is left out. `class_` is class, `a_b` is a-b."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_joined(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>" if name in _VOID else f"<{name}{written}>{_joined(children)}</{name}>")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text)


def _joined(content: Any) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, Iterable) and not isinstance(content, str):
        return "".join(map(_joined, content))
    return "" if content is None else html.escape(printable(str(content)))
