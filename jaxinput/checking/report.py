"""What a check found."""

import dataclasses
from typing import Literal

from jaxinput.file_usage import FileUsage

VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    """Something about one record, or with `index` None about the whole dataset.

    An "error" stops training, or is skipped if the config says so. A "warning" is repaired, or does not affect
    training. "config" marks sound data that the config leaves out.
    """

    severity: Literal["error", "warning", "config"]
    kind: str
    message: str
    count: int = 1
    index: int | None = None
    id: int | str | None = None
    where: str = ""


@dataclasses.dataclass(frozen=True)
class ClassCount:
    id: int
    name: str | None
    instances: int
    records: int


@dataclasses.dataclass(frozen=True)
class Spread:
    least: int
    median: int
    most: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """The statistics cover the readable records, as stored. One that does not apply to the data is None."""

    version: int = VERSION
    would_fail: bool
    records: int
    bad_records: int
    heights: Spread | None
    widths: Spread | None
    instances: int | None
    instances_per_record: Spread | None
    #: The first of the records with the most instances.
    fullest_record: int | None
    records_without_instances: int | None
    classes: list[ClassCount]
    findings: list[Finding]
    #: None for a source that does not come from `open_source`.
    files: FileUsage | None = None
