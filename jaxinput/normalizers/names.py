"""The normalizers by the names that GANSynth's `data_normalizer` takes."""

import dataclasses
import types
from collections.abc import Mapping
from typing import Any

from jaxinput.normalizers.base import Normalizer, PrespecifiedNormalizer
from jaxinput.normalizers.fitted import ChannelNormalizer, FrequencyNormalizer
from jaxinput.settings import unknown_name

DEFAULT = "specgrams_prespecified_normalizer"

registry: Mapping[str, type[Normalizer]] = types.MappingProxyType(
    {
        "none": Normalizer,
        DEFAULT: PrespecifiedNormalizer,
        ChannelNormalizer.upstream_name: ChannelNormalizer,
        FrequencyNormalizer.upstream_name: FrequencyNormalizer,
    }
)


def create(data_normalizer: str = DEFAULT, **settings: Any) -> Normalizer:
    """The named normalizer. Settings that belong to the other kinds are ignored, so one set serves all."""
    if data_normalizer not in registry:
        raise unknown_name("There is no data_normalizer", data_normalizer, registry)
    kind = registry[data_normalizer]
    others = set().union(*map(_settings, registry.values())) - _settings(kind)
    return kind(**{name: value for name, value in settings.items() if name not in others})


def _settings(kind: type[Normalizer]) -> set[str]:
    return {field.name for field in dataclasses.fields(kind)}
