"""Captions: one is picked, the user's function tokenizes it, and the tokens are brought to one length."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np

from jaxinput import counters
from jaxinput.errors import ConfigError, DataError
from jaxinput.example import Example, require
from jaxinput.transforms.base import Map, RandomMap
from jaxinput.transforms.user import Apply

MaxTokens = Annotated[int, msgspec.Meta(ge=1, le=2**20)]
Token = Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PickCaption(RandomMap):
    """Adds `caption`: `text`, or one of its entries if it is a list. Blank entries are passed over.

    Attributes:
        number: The entry to take, from 0. By default it is drawn.
    """

    name: str = "caption"
    number: Annotated[int, msgspec.Meta(ge=0)] | None = None

    reads: ClassVar[tuple[str, ...]] = ("text",)

    @property
    def is_random(self) -> bool:
        return self.number is None

    def random_map(self, example: Example, rng: np.random.Generator) -> Example:
        text = require(example, "text", "PickCaption")
        text = text.tolist() if isinstance(text, np.ndarray) else text
        entries = text if isinstance(text, list | tuple) else [text]
        captions = [caption for caption in map(_decoded, entries) if caption.strip()]
        if len(captions) <= (self.number or 0):
            found = f"{len(captions)} captions, so none of number {self.number}" if captions else "no caption"
            raise DataError(f'The record has {found}. Filter the source, or give on_error="skip".')
        return {
            **example,
            "caption": captions[int(rng.random() * len(captions)) if self.is_random else self.number or 0],
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class PadTokens(Map):
    """Turns the tokenized `caption` into `tokens`, int32 [max_tokens], and `token_mask`, which is false on padding.

    It takes a list or an array of ids, or what a Hugging Face tokenizer returns. A longer caption is cut, and counted.

    Attributes:
        pad_token: The id that follows the caption.
        keep_last_token: A caption that is cut keeps its last token, which CLIP reads its embedding from.
    """

    name: str = "pad_tokens"
    max_tokens: MaxTokens = 77
    pad_token: Token = 0
    keep_last_token: bool = True

    def outputs(self) -> tuple[str, ...]:
        return ("tokens", "token_mask")

    def padding(self, key: str) -> Any:
        return self.pad_token if key == "tokens" else None

    def map(self, example: Example) -> Example:
        ids = self._ids(require(example, "caption", "PadTokens"))
        if len(ids) > self.max_tokens:
            message = f"A caption of {len(ids)} tokens was cut to max_tokens={self.max_tokens}."
            counters.count("captions_truncated", message)
            ids = np.append(ids[: self.max_tokens - 1], ids[-1 if self.keep_last_token else self.max_tokens - 1])
        tokens = np.full(self.max_tokens, self.pad_token, np.int32)
        tokens[: len(ids)] = ids
        rest = {key: value for key, value in example.items() if key != "caption"}
        return {**rest, "tokens": tokens, "token_mask": np.arange(self.max_tokens) < len(ids)}

    def _ids(self, given: Any) -> np.ndarray:
        if isinstance(given, Mapping):
            ids, mask = given.get("input_ids"), given.get("attention_mask")
        else:
            ids, mask = getattr(given, "ids", given), getattr(given, "attention_mask", None)
        ids = np.asarray(ids)
        ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids
        if ids.ndim != 1 or (len(ids) and (ids.dtype.kind not in "iu" or (ids.astype(np.int32) != ids).any())):
            raise ConfigError(f"The caption must be tokenized into a list of 32-bit integers, but it is {given!r:.60}.")
        if mask is not None:
            return ids[np.ravel(mask) != 0]
        if len(ids) > 1 and ids[-2] == ids[-1] == self.pad_token:
            message = "The tokenizer seems to pad, and `token_mask` is true on that padding. Turn that off."
            counters.count("captions_padded_already", message)
        return ids


def tokenizing(tokenize: Callable[..., Any]) -> Apply:
    """The transform that runs it on `caption`. Only an argument named `rng` gets the generator.

    The signatures of compiled tokenizers seem to ask for a second argument, which is a second text.
    """
    try:
        draws = "rng" in inspect.signature(tokenize).parameters
    except (TypeError, ValueError):
        draws = False
    return Apply(tokenize if draws else functools.partial(_on_text, tokenize), key="caption", name="tokenize")


def _on_text(tokenize: Callable[[str], Any], text: str) -> Any:
    return tokenize(text)


def utf8_tokens(text: str) -> np.ndarray:
    """Each UTF-8 byte plus 3, between a 1 and a 2."""
    return np.concatenate([[1], np.frombuffer(text.encode(errors="replace"), np.uint8).astype(np.int32) + 3, [2]])


def _decoded(entry: Any) -> str:
    if isinstance(entry, bytes):
        try:
            return entry.decode()
        except UnicodeDecodeError:
            raise DataError(f"The caption {entry!r:.60} is not UTF-8.") from None
    if entry is not None and not isinstance(entry, str):
        raise DataError(f"`text` must be a string or a list of strings, but it holds {entry!r:.60}.")
    return entry or ""
