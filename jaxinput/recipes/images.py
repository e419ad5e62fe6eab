"""The settings that image recipes share."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

from jaxinput.recipes.base import Mode, Recipe, require_fields
from jaxinput.settings import Channels, Count
from jaxinput.source import Source
from jaxinput.transforms.batch_steps import Layout, LayoutName
from jaxinput.transforms.values import IMAGENET_MEAN, IMAGENET_STDDEV, Normalize


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageRecipe(Recipe):
    """
    Attributes:
        mean_rgb, stddev_rgb: Images become (pixel - mean) / stddev, for pixels in 0..255.
        input_rand_hflip: Mirror half of the training images.
        scaled_decoding: See `transforms.Decode`.
        layout, space_to_depth, merge_rows: See `transforms.Layout`.
    """

    mean_rgb: Channels = IMAGENET_MEAN
    stddev_rgb: Channels = IMAGENET_STDDEV
    input_rand_hflip: bool = True
    scaled_decoding: bool = False
    layout: LayoutName = "NHWC"
    space_to_depth: Count = 1
    merge_rows: bool = False

    spellings: ClassVar[Mapping[str, str]] = {
        **Recipe.spellings,
        "data_format": 'layout="NCHW" for channels_first',
        "transpose_input": 'layout="HWCN" or layout="HWNC"',
        "conv0_space_to_depth_block_size": "space_to_depth",
        "use_space_to_depth": "space_to_depth=2",
        "aug_rand_hflip": "input_rand_hflip",
    }
    presentation: ClassVar[frozenset[str]] = Recipe.presentation | {
        "layout",
        "space_to_depth",
        "merge_rows",
        "transpose_labels",
    }

    def check_source(self, source: Source, mode: Mode) -> None:
        require_fields(source, ["image"], type(self).__name__, "Choose a recipe for that kind of data.")

    def _normalize(self) -> Normalize:
        return Normalize(mean_rgb=self.mean_rgb, stddev_rgb=self.stddev_rgb)

    def _layout(self, grid_keys: tuple[str, ...] = (), batch_last_keys: tuple[str, ...] = ()) -> Layout:
        return Layout(
            layout=self.layout,
            space_to_depth=self.space_to_depth,
            merge_rows=self.merge_rows,
            grid_keys=grid_keys,
            batch_last_keys=batch_last_keys,
        )
