"""Local paths and URLs as strings, alike. Nothing here touches storage."""

import itertools
import os
import posixpath
import re
from collections.abc import Iterable

from jaxinput.errors import ConfigError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(::[^/]*)?://")
_CLUTTER = {"__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir"}


def is_remote(path: str) -> bool:
    return not path.startswith("/") and _URL.match(path) is not None


def normalise(path: str | os.PathLike[str]) -> str:
    """An absolute local path, or a URL without a closing slash."""
    text = os.fspath(path).removeprefix("file://")
    if not text:
        raise ConfigError("The path is empty. Give a file, a folder, a pattern or a URL.")
    return text.rstrip("/") if is_remote(text) else os.path.abspath(os.path.expanduser(text))


def join(folder: str, *names: str) -> str:
    """Follows `names`, which may hold ".." or be absolute, from `folder`."""
    for name in names:
        if is_remote(name):
            folder = name
        elif is_remote(folder) and not name.startswith("/"):
            scheme, _, rest = folder.partition("://")
            folder = f"{scheme}://{posixpath.normpath(posixpath.join(rest, name))}"
        else:
            folder = posixpath.normpath(posixpath.join(folder, name))
    return folder


def parent(path: str) -> str:
    """The folder that holds `path`. A root, or a bucket, is its own parent."""
    if is_remote(path) and "/" not in path.partition("://")[2]:
        return path
    return posixpath.dirname(path)


def basename(path: str) -> str:
    return path.rpartition("/")[2]


def relative(path: str, folder: str) -> str:
    """The name that `join(folder, name)` turns back into `path`."""
    if path.startswith(folder + "/"):
        return path[len(folder) + 1 :]
    if is_remote(path) or is_remote(folder):
        same_bucket = path.split("/", 3)[:3] == folder.split("/", 3)[:3]
        return posixpath.relpath("/" + path, "/" + folder) if same_bucket else path
    return posixpath.relpath(path, folder)


def common_folder(paths: Iterable[str]) -> str:
    """The deepest folder that holds all of the files; the first one's, if they are in different stores."""
    folders = [parent(path) for path in paths]
    levels = zip(*(folder.split("/") for folder in set(folders)), strict=False)
    shared = "/".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
    if is_remote(folders[0]):
        return shared if shared.partition("://")[2] else folders[0]
    return shared or "/"


def is_hidden(name: str) -> bool:
    """Whether a name is hidden, or is the clutter that file managers and archivers leave."""
    return name.startswith(".") or name in _CLUTTER


def suffix(name: str) -> str:
    """The extension with its dot, in lower case; "" if there is none."""
    dot = name.rfind(".")
    return name[dot:].lower() if dot > name.rfind("/") + 1 else ""


def stem(name: str) -> str:
    """A name or a path without its extension."""
    dot = name.rfind(".")
    return name[:dot] if dot > name.rfind("/") + 1 else name


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")
