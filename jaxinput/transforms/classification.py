"""Steps for classifiers: the label, and the order of the colour channels."""

import dataclasses

import numpy as np

from jaxinput.errors import DataError
from jaxinput.example import Example
from jaxinput.transforms.base import Batch, BatchStep, Map

_FOR_UNLABELLED = 'Label it, or use mode="predict" for unlabelled data.'


@dataclasses.dataclass(frozen=True, kw_only=True)
class RequireLabel(Map):
    """Makes `label` an int32 class from 0, and refuses a record that has none. A vector, such as one-hot, passes."""

    name: str = "label"

    def map(self, example: Example) -> Example:
        label = example.get("label")
        if type(label) is np.int32 and label >= 0:
            return example
        if label is None:
            present = ", ".join(key for key in example if not key.startswith("_") and key != "label")
            raise DataError(f"The record has no label; it has only: {present}. {_FOR_UNLABELLED}")
        values = np.asarray(label)
        if not values.size or (isinstance(label, str | bytes) and not label.strip()):
            raise DataError(f"The record's label is empty. {_FOR_UNLABELLED}")
        if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
            raise _not_a_class(label)
        if values.size > 1:
            return example
        number = values.item()
        if number == -1:
            raise DataError(f"The record's label is -1, which stands for none. {_FOR_UNLABELLED}")
        if number != int(number) or not 0 <= number < 2**31:
            raise _not_a_class(number)
        return {**example, "label": np.int32(number)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToBGR(BatchStep):
    """Reverses the channels of `images`, on the devices. It comes before `Layout`; steps on examples see RGB."""

    name: str = "bgr"

    def touches(self, key: str) -> bool:
        return key == "images"

    def finish(self, batch: Batch) -> Batch:
        return {**batch, "images": batch["images"][..., ::-1]}


def _not_a_class(label: object) -> DataError:
    return DataError(
        f"The record's label is {label!r:.40}, not a class number from 0. Convert it in a step of your own: "
        'recipe.insert(step, before="label").'
    )
