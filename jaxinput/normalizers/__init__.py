"""GANSynth's spectrogram normalizers. Each is a transform too, and works under `jit` and `grad`."""

from jaxinput.normalizers.base import Normalizer, PrespecifiedNormalizer
from jaxinput.normalizers.fitted import ChannelNormalizer, FrequencyNormalizer
from jaxinput.normalizers.names import create, registry

__all__ = [
    "ChannelNormalizer",
    "FrequencyNormalizer",
    "Normalizer",
    "PrespecifiedNormalizer",
    "create",
    "registry",
]
