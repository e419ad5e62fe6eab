"""Tells the other transforms what an example's further fields are."""

import dataclasses
from typing import Any

from jaxinput.example import Example, geometry_of, noted
from jaxinput.fields import STANDARD, Declared, declared
from jaxinput.transforms.base import Map


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeclareFields(Map):
    """A recipe's `fields=`, for a plain list or a Grain chain. It comes before any geometry.

    Attributes:
        fields: A kind from `jaxinput.fields` for each key. The field may be made by a later transform.
        instance_keys: Further fields that have one entry per box.
    """

    name: str = "fields"
    fields: Any = Declared()  # noqa: RUF009
    instance_keys: tuple[str, ...] = ()
    #: A loader sets it to the patterns of the fields that the user has asked for.
    _kept: tuple[str, ...] = dataclasses.field(default=(), repr=False)

    def validate(self) -> None:
        object.__setattr__(self, "fields", declared(self.fields))

    def changed_settings(self) -> dict[str, Any]:
        return described(super().changed_settings())

    def map(self, example: Example) -> Example:
        geometry = geometry_of(example)
        per_instance = (key for key, kind in self.fields.items() if getattr(kind, "per_instance", False))
        return noted(
            example,
            kinds={**geometry.kinds, **self.fields},
            instance_keys=(*geometry.instance_keys, *self.instance_keys, *per_instance),
            kept=geometry.kept + self._kept,
        )

    def padding(self, key: str) -> Any:
        return getattr(self.fields.get(key) or STANDARD.get(key), "fill", None)


def described(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings with their declared fields as a config writes them, so that a saved state can hold them."""
    if not isinstance(kinds := settings.get("fields"), Declared):
        return settings
    return {**settings, "fields": {key: {type(kind).__name__: kind.changed_settings()} for key, kind in kinds.items()}}
