"""YAML as people type and paste it, into plain values. It builds no objects, and aliases cannot blow it up."""

import re
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node

from jaxinput.errors import MAX_CONFIG_BYTES

# Text that is copied from a web page has no-break spaces where YAML wants plain ones.
_ODD_SPACES = "\u00a0\u2007\u202f\u3000"
_LAYOUT = re.compile(
    rf"""(?P<quoted>(?<!\w)(?:"[^"\n]*"|'[^'\n]*'))"""
    rf"|(?:^|(?<=[:,\[{{]))[- {_ODD_SPACES}]++|[ {_ODD_SPACES}]++(?=[#\r\n]|\Z)|[ {_ODD_SPACES}]++(?P<inside>)",
    re.MULTILINE,
)


class YamlError(ValueError):
    """The text cannot be read. `line` counts from 1, and is None where no one line is at fault."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


def parse(text: str, *, typed: bool) -> Any:
    """The document's value. Unless `typed`, every scalar stays a string, so that a class named "no" stays one."""
    text = _LAYOUT.sub(_plain_spaces, text)
    yaml = YAML(typ="safe" if typed else "base", pure=True)
    try:
        root = yaml.compose(text)
        if root is None:
            return None
        _expanded_size(root, {})
        return yaml.constructor.construct_document(root)
    except YamlError:
        raise
    except (YAMLError, ValueError, TypeError, RecursionError, AssertionError, OverflowError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        problem = problem or str(error).partition("\n")[0]
        if "escape" in problem:
            problem += ". Write a Windows path in single quotes, or with forward slashes"
        raise YamlError(f"not valid YAML: {problem:.300}.", mark.line + 1 if mark else None) from None


def _plain_spaces(match: re.Match[str]) -> str:
    if match["quoted"] or match["inside"] is not None:
        return match[0]
    return re.sub(f"[{_ODD_SPACES}]", " ", match[0])


def _expanded_size(node: Node, known: dict[int, int]) -> int:
    """Counts each alias and merge key in full, while visiting each node once."""
    if id(node) not in known:
        known[id(node)] = MAX_CONFIG_BYTES  # A node that holds itself has no end.
        size = 1 + len(node.value)
        if not isinstance(node.value, str):
            children = [part for pair in node.value for part in pair] if isinstance(node, MappingNode) else node.value
            for child in children:
                size += _expanded_size(child, known)
        if size > MAX_CONFIG_BYTES:
            raise YamlError("past the limit of 1 MiB for a config, with its aliases expanded.")
        known[id(node)] = size
    return known[id(node)]
