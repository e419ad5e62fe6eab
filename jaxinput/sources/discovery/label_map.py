"""The `label_map.pbtxt` files of the TensorFlow Object Detection API."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from jaxinput.errors import DataError
from jaxinput.sources import paths
from jaxinput.sources.discovery.listing import Listing
from jaxinput.sources.storage import Entry

_MAX_BYTES = 16 << 20
_ITEM = re.compile(r"^\s*item\s*:?\s*[{<]", re.MULTILINE)
_SUFFIXES = (".pbtxt", "label_map.txt", "labelmap.txt")


def _label_map_class() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="label_map.proto")
    item = file.message_type.add(name="Item")
    item.field.add(name="name", number=1, type=field.TYPE_STRING)
    item.field.add(name="id", number=2, type=field.TYPE_INT32)
    item.field.add(name="display_name", number=3, type=field.TYPE_STRING)
    file.message_type.add(name="Map").field.add(name="item", number=1, type_name=".Item", label=field.LABEL_REPEATED)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Map"))


@dataclasses.dataclass(frozen=True)
class LabelMap:
    path: str = dataclasses.field(compare=False)
    #: Id to the name to show.
    names: dict[int, str]
    #: Every id with each of its spellings.
    spellings: frozenset[tuple[int, str]]

    def agreement(self, texts: Mapping[int, str], offset: int = 0) -> int:
        """How many of the records' own class names it has under their id plus `offset`."""
        return sum((key + offset, text) in self.spellings for key, text in texts.items())

    def is_foreign(self, texts: Mapping[int, str]) -> bool:
        """Whether it is plainly another dataset's: it has none of the records' names, nor all of their ids."""
        shares_a_name = not {name for _, name in self.spellings}.isdisjoint(texts.values())
        return not shares_a_name and not texts.keys() <= self.names.keys()


def read(listing: Listing, path: str) -> LabelMap:
    return parse(listing.read_text(path, _MAX_BYTES), path)


def is_one(content: str) -> bool:
    return _ITEM.search(content) is not None


def find(listing: Listing, candidates: Sequence[Entry], texts: Mapping[int, str]) -> LabelMap | None:
    """The label map among a folder's files. Of several, the one that fits the records' class names best."""
    named = {entry.path: listing.peek_text(entry.path, _MAX_BYTES) for entry in candidates if may_be_one(entry)}
    maps = [parse(content, path) for path, content in named.items() if is_one(content)]
    maps = [found for found in maps if not found.is_foreign(texts)]
    best = max((found.agreement(texts) for found in maps), default=0)
    maps = [found for found in maps if found.agreement(texts) == best]
    if any(found != maps[0] for found in maps):
        names = ", ".join(paths.basename(found.path) for found in maps)
        raise DataError(f"There are several label maps: {names}. Pass label_map=.", paths.parent(maps[0].path))
    return read(listing, maps[0].path) if maps else None


def may_be_one(entry: Entry) -> bool:
    return entry.name.lower().endswith(_SUFFIXES) and not entry.is_dir and entry.size <= _MAX_BYTES


def parse(text: str, path: str) -> LabelMap:
    try:
        items = text_format.Parse(text, _label_map_class()(), allow_unknown_field=True).item
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise DataError(f"The label map cannot be read: {error!s:.300}. Fix it, or pass label_map=.", path) from None
    names: dict[int, str] = {}
    for number, item in enumerate(items, 1):
        if not item.HasField("id") or not (item.name or item.display_name):
            raise DataError(f"Item {number} of the label map needs both an id and a name.", path)
        names.setdefault(item.id, item.display_name or item.name)  # Several names may share an id.
    if not names:
        raise DataError("The label map has no items. Each is written as item { id: 1 name: 'cat' }.", path)
    spellings = frozenset((item.id, name) for item in items for name in (item.name, item.display_name))
    return LabelMap(path, names, spellings)
