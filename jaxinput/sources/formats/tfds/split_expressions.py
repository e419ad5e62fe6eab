"""TFDS split expressions, such as "train[:10%]+validation", without importing TFDS."""

import re
from collections.abc import Mapping, Sequence

from jaxinput.errors import ConfigError
from jaxinput.sources.discovery.split_names import means

_TERM = re.compile(r"([\w-]+)(?:\[([^\]:]*)(:[^\]:]*)?\])?")
_BOUND = re.compile(r"(-?[0-9][0-9_]{0,18}(?<!_)(\.[0-9]{1,18})?)(%|shard)?")


def select(expression: str, shard_lengths: Mapping[str, Sequence[int]]) -> list[tuple[str, int, int]]:
    """The split, first record and end of each term. Percentages round to the closest record, as in TFDS."""
    if not isinstance(expression, str):
        raise ConfigError(f"split must be text, such as 'train[:10%]', not {expression!r}.")
    terms = []
    for term in expression.replace(" ", "").split("+"):
        if term == "all":
            terms += [(name, 0, sum(shard_lengths[name])) for name in shard_lengths]
            continue
        match = _TERM.fullmatch(term)
        if match is None:
            raise _unreadable(term)
        name, first, last = match.groups()
        if name not in shard_lengths:  # "val" for "validation", as in the other formats.
            name = next((own for own in shard_lengths if means(name, own) and means(own, name)), name)
        if name not in shard_lengths:
            raise ConfigError(f"There is no split {name!r}. The splits are: {', '.join(shard_lengths)}.")
        terms.append((name, *_bounds(term, first, last, shard_lengths[name])))
    if not any(start < stop for _, start, stop in terms):
        raise ConfigError(f"The split {expression!r} has no records. Choose a wider slice.")
    return [(name, start, stop) for name, start, stop in terms if start < stop]


def _bounds(term: str, first: str | None, last: str | None, lengths: Sequence[int]) -> tuple[int, int]:
    total = sum(lengths)
    if first is None:
        return 0, total
    texts = (first, (last or "")[1:])
    matches = [_BOUND.fullmatch(text) for text in texts]
    units = {match[3] for match in matches if match and match[3]}
    if len(units) > 1 or any(text and not match for text, match in zip(texts, matches, strict=True)):
        raise _unreadable(term)
    if (last is None and units != {"shard"}) or (units != {"%"} and any(m and m[2] for m in matches)):
        raise _unreadable(term)
    start, stop = (float(match[1].replace("_", "")) if match else None for match in matches)
    if last is None:  # One shard.
        stop = (start or 0) + 1 or None

    def position(bound: float) -> int:
        if units == {"shard"}:
            count = sum(lengths[: int(bound)]) if abs(bound) <= len(lengths) else total + 1
        else:
            count = round(bound * total / 100) if units else int(bound)
        if abs(count) > total:
            raise ConfigError(f"{term!r} reaches outside the split's {total} records in {len(lengths)} shards.")
        return count + total if count < 0 else count

    return 0 if start is None else position(start), total if stop is None else position(stop)


def _unreadable(term: str) -> ConfigError:
    return ConfigError(
        f"Cannot read the split {term!r}. Write it as 'train', 'train[:10%]', 'train[100:200]', "
        "'train[2shard]' or 'train+test'."
    )
