"""How many of a dataset's files a source uses, and why it leaves the others."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Leftover:
    """The files that are left for one reason. `examples` are the first of them, from the dataset's folder on."""

    kind: str
    reason: str
    count: int
    examples: list[str]


@dataclasses.dataclass(frozen=True)
class FileUsage:
    used: int
    left: list[Leftover]
