"""What every recipe has: a list of named transforms per mode, and ways to change that list."""

import dataclasses
import itertools
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

from jaxinput.counters import logger
from jaxinput.errors import ConfigError
from jaxinput.example import noted
from jaxinput.fields import STANDARD, Declared, declared
from jaxinput.recipes import applying
from jaxinput.recipes.buckets import Buckets
from jaxinput.recipes.fitting import fitting_presets
from jaxinput.recipes.preparing import asking, prepared, warn_of_two_scales
from jaxinput.settings import FloatName, Settings, convert, unknown_name
from jaxinput.source import Source
from jaxinput.transforms.base import Combine, Transform
from jaxinput.transforms.declaring import DeclareFields, described
from jaxinput.transforms.decode import Decode
from jaxinput.transforms.user import as_transform

Mode = Literal["train", "eval", "predict"]
MODES: tuple[Mode, ...] = typing.get_args(Mode)


class _Edit(NamedTuple):
    action: Literal["before", "after", "replace", "spell"]
    target: str | None
    steps: tuple[Transform, ...]
    modes: tuple[Mode, ...]
    modes_given: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    """A model family's settings, and the transforms that they stand for.

    A subclass gives `make_transforms` and `batch_keys`, and may give `check_source` and `make_buckets`.

    Attributes:
        keep: Further fields of the examples that reach the batch.
        fields: Further fields that reach the batch, each with its kind from `jaxinput.fields`, so that it follows
            the image. In predict mode they may be absent.
        instance_keys: Further fields with one entry per box. They are filtered and padded with it, and kept.
        dtype: Of the pictures, or of whatever the model takes in.
        use_fake_data: Repeat the first batch for ever, to time a model without its input.
    """

    keep: tuple[str, ...] = ()
    fields: Any = Declared()  # noqa: RUF009
    instance_keys: tuple[str, ...] = ()
    dtype: FloatName = "float32"
    use_fake_data: bool = False
    _edits: Any = dataclasses.field(default=(), repr=False)

    spellings: ClassVar[Mapping[str, str]] = {
        "use_bfloat16": 'dtype="bfloat16"',
        "mixed_precision": 'dtype="bfloat16" or dtype="float16"',
        "batch_size": "the loader's global_batch_size",
        "is_training": 'the loader\'s mode="train" or mode="eval"',
        "num_examples": "the loader's max_examples or max_steps",
        "hosts_per_dataset_shard": "the loader's locality",
        "tf_random_seed": "the loader's seed",
        "drop_remainder": "the loader's drop_remainder, or no setting: the last step is padded, and `valid` marks that",
        "dynamic_input_shapes": "size buckets, as in Classification(image_size=None) or mask_rcnn_short_long",
        "num_shards": "no setting: each host builds its own rows. For fewer files a host, use the loader's locality",
    }
    #: Settings that leave the stream's content alone, and so stay out of an iterator's saved state.
    presentation: ClassVar[frozenset[str]] = frozenset({"use_fake_data"})

    def make_transforms(self, mode: Mode) -> Iterable[Any]:
        """The recipe's own list, before any edit. None stands for a transform that is turned off."""
        raise ConfigError(f"{type(self).__name__} has no transforms. Give it a method make_transforms(self, mode).")

    def batch_keys(self, mode: Mode) -> tuple[str, ...]:
        """Shell-style patterns of the batch's keys. The loader itself supplies `source_ids`."""
        raise ConfigError(f"{type(self).__name__} names no fields. Give it a method batch_keys(self, mode).")

    def check_source(self, source: Source, mode: Mode) -> None:
        """Raises `ConfigError` if these settings cannot work on `source`."""

    def make_buckets(self, source: Source, mode: Mode) -> Buckets | None:
        """How the records are grouped, from the source's index alone. None means one group of all."""
        return None

    # The library calls the four hooks by these older names, so that a subclass may override either.

    def _transforms(self, mode: Mode) -> Iterable[Any]:
        return self.make_transforms(mode)

    def _outputs(self, mode: Mode) -> tuple[str, ...]:
        return tuple(self.batch_keys(mode))

    def _check(self, source: Source, mode: Mode) -> None:
        self.check_source(source, mode)

    def _buckets(self, source: Source, mode: Mode) -> Buckets | None:
        return self.make_buckets(source, mode)

    def _planned(self, source: Source, mode: Mode) -> Buckets | None:
        """The buckets, which may also give their canvases as a field `_canvas`."""
        if (buckets := self._buckets(source, mode)) is None:
            return None
        fields = [noted(dict(each), canvas=each["_canvas"]) if "_canvas" in each else each for each in buckets.fields]
        return Buckets(buckets.assignment, fields)

    def _kept(self, mode: Mode = "train") -> tuple[str, ...]:
        """The fields that the batch must have."""
        return (*self.keep, *self.instance_keys, *(() if mode == "predict" else self._declared))

    @property
    def _declared(self) -> Declared:
        return self.fields if isinstance(self.fields, Declared) else Declared()

    def _prepared(self, source: Source, mode: Mode) -> tuple[list[Transform], tuple[str, ...]]:
        """The transforms as a loader runs them, and the patterns of all the batch's keys."""
        steps, outputs = self.transforms(mode), self._outputs(mode)
        self._check(source, mode)
        self._warn_of_augmented_evaluation(mode)
        if mode != "train":
            warn_of_two_scales(steps, outputs)
        # A built-in recipe's own keys need no watching, which saves the presets a transform.
        own = outputs if isinstance(self, PlainList) or not _is_built_in(self) else STANDARD.keys() & outputs
        declaration = DeclareFields(
            fields=self._declared, instance_keys=self.instance_keys, _kept=(*self._kept(), *own)
        )
        steps = prepared(asking(steps, declaration._kept), source, declaration, labelled=mode != "predict")
        return steps, (*outputs, *self._declared, *(key for step in steps for key in step.outputs()))

    def _warn_of_augmented_evaluation(self, mode: Mode) -> None:
        for edit in self._edits:
            by_default = edit.action in ("before", "after") and mode in edit.modes and not edit.modes_given
            if by_default and mode != "train" and edit.steps[0].is_random:
                logger.warning(
                    '%r takes random numbers, and was inserted in %s mode too. Give insert modes="train" to augment '
                    'only in training, or modes=["train", "eval", "predict"] if that is meant.',
                    edit.steps[0].name,
                    mode,
                )

    def changed_settings(self) -> dict[str, Any]:
        return described(super().changed_settings())

    def validate(self) -> None:
        super().validate()
        if type(self).__dataclass_fields__["fields"] is Recipe.__dataclass_fields__["fields"]:  # Else a subclass's own.
            object.__setattr__(self, "fields", declared(self.fields))
        for mode in MODES:
            self.transforms(mode)

    def transforms(self, mode: Mode) -> list[Transform]:
        """The steps of `mode`, in order. Each has a `name` that no other has."""
        steps = self._own_transforms(convert(mode, Mode, "mode"))
        for action, target, new, modes, _ in self._edits:
            names = [step.name for step in steps]
            gone = target is not None and target not in names
            if mode not in modes or (gone and not new):
                continue
            if gone:
                raise ConfigError(f"These settings leave no step {target!r} for {new[0].name!r}. Change them first.")
            if action == "spell":
                start, stop = 0, len(steps)
            else:
                start = len(steps) if target is None else names.index(target) + (action == "after")
                stop = start + (action == "replace")
            steps[start:stop] = _named(new, names[:start] + names[stop:])
        if any(step.needs_masks for step in steps):
            return [dataclasses.replace(step, masks=True) if isinstance(step, Decode) else step for step in steps]
        return steps

    def apply(self, example: Any, *, mode: Mode = "predict", seed: int = 0) -> dict[str, Any]:
        """A batch of one in NumPy, as a loader would give it but for `index` and `source_ids`. It serves a model.

        `example` is a dict, or just an image: a local path, a file's bytes, a Pillow image or an RGB array. Any
        random draws come from `seed`, and are not a loader's.
        """
        return applying.apply(self, example, mode, seed)

    def insert(
        self,
        step: Any,
        *,
        before: str | None = None,
        after: str | None = None,
        modes: Mode | Sequence[Mode] | None = None,
        name: str | None = None,
        until_step: int | None = None,
    ) -> Self:
        """A recipe with one more step: a transform, a Grain `Map` or `RandomMap`, or a function.

        It goes before or after the named step, in every mode that has that step unless `modes` says otherwise.
        With neither, it goes last. A step that combines records is for training only, by default.
        """
        if before is not None and after is not None:
            raise ConfigError("Give insert either before= or after=, not both.")
        new = as_transform(step, name=name, until_step=until_step)
        if modes is None and isinstance(new, Combine):
            modes = "train"
        return self._edited("after" if before is None else "before", before or after, (new,), modes)

    def replace(self, name: str, step: Any, *, modes: Mode | Sequence[Mode] | None = None) -> Self:
        """A recipe with `step` in the place of the named one, and under its name."""
        return self._edited("replace", name, (as_transform(step, name=name),), modes)

    def remove(self, name: str, *, modes: Mode | Sequence[Mode] | None = None) -> Self:
        """A recipe without the named step."""
        return self._edited("replace", name, (), modes)

    def with_transforms(self, steps: Iterable[Any], *, modes: Mode | Sequence[Mode] | None = None) -> Self:
        """A recipe with `steps` in place of its whole list. Its buckets and its batch's keys stay."""
        return self._edited("spell", None, tuple(map(as_transform, steps)), modes)

    def _own_transforms(self, mode: Mode) -> list[Transform]:
        declaration = DeclareFields(fields=self._declared) if self._declared else None
        return _named([as_transform(step) for step in (declaration, *self._transforms(mode)) if step is not None], [])

    def _edited(self, action: Any, target: str | None, steps: tuple[Transform, ...], modes: Any) -> Self:
        names = {mode: [step.name for step in self.transforms(mode)] for mode in MODES}
        if modes is None:
            chosen = tuple(mode for mode in MODES if target is None or target in names[mode]) or MODES
        else:
            chosen = tuple(convert(mode, Mode, "modes") for mode in ([modes] if isinstance(modes, str) else modes))
        for mode in chosen:
            if target is not None and target not in names[mode]:
                raise unknown_name(f"In {mode} mode, {type(self).__name__} has no step", target, names[mode])
        return dataclasses.replace(self, _edits=(*self._edits, _Edit(action, target, steps, chosen, modes is not None)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlainList(Recipe):
    """A user's own list as a recipe. Every field that the list leaves reaches the batch."""

    def make_transforms(self, mode: Mode) -> Iterable[Transform | None]:
        return ()

    def batch_keys(self, mode: Mode) -> tuple[str, ...]:
        return ("[!_]*",)


def as_recipe(recipe: Recipe | Sequence[Any]) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, list | tuple):
        return PlainList().with_transforms(recipe)
    raise ConfigError(
        f"{recipe!r} is not a recipe. Give one such as recipes.EfficientDet(), or a list of transforms; "
        "jaxinput.load takes the name of a preset."
    )


def require_fields(source: Source, fields: Iterable[str], user: str, way_out: str) -> None:
    """Refuses a source that is known to lack one of `fields`."""
    for field in fields:
        if source.known_to_lack(field):
            present = ", ".join(sorted(source.fields))
            unread = source.unread_labels() if field != "masks" else None
            advice = unread or f"{way_out} {fitting_presets(source)}".strip()
            raise ConfigError(f"{user} needs {field!r}, but this dataset has only: {present}. {advice}")


def _is_built_in(recipe: Recipe) -> bool:
    return type(recipe).__module__.startswith("jaxinput.")


def _named(steps: Iterable[Transform], taken: list[str]) -> list[Transform]:
    """Numbers the repeats of a name: flip, flip_2. Steps that were there first keep theirs, and so their draws."""
    named: list[Transform] = []
    for step in steps:
        used = {*taken, *(other.name for other in named)}
        names = itertools.chain([step.name], (f"{step.name}_{count}" for count in itertools.count(2)))
        name = next(name for name in names if name not in used)
        named.append(step if name == step.name else dataclasses.replace(step, name=name))
    return named
