"""What a timm checkpoint's config says of its input."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxinput.errors import ConfigError


def timm_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """`Classification`'s settings, from a `config.json` or the `pretrained_cfg` in that."""
    config = config.get("pretrained_cfg", config)
    if missing := {"input_size", "crop_pct", "interpolation", "mean", "std"} - config.keys():
        raise ConfigError(f"This is no timm config: it lacks {', '.join(sorted(missing))}.")
    return {
        "image_size": config["input_size"][1:],
        "crop_pct": config["crop_pct"],
        "crop_mode": config.get("crop_mode") or "center",
        "interpolation": {"bilinear": "antialias"}.get(config["interpolation"], config["interpolation"]),
        "mean_rgb": 255 * np.array(config["mean"]),
        "stddev_rgb": 255 * np.array(config["std"]),
    }
