"""`jaxinput check`."""

import collections
import dataclasses
import json
import sys
from collections.abc import Iterator
from typing import Any

import click

from jaxinput.checking.report import VERSION, Finding, Report, Spread
from jaxinput.cli.config_options import ConfigChoice, config_options
from jaxinput.cli.options import Data, data_options
from jaxinput.errors import ConfigError, DataError, printable

_CASES_SHOWN = 5
_CLASSES_SHOWN = 100


@click.command("check")
@config_options()
@data_options(required=False)
@click.option("--all", "everything", is_flag=True, help="List every warning and class, not only the first few.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole report as JSON.")
@click.option("--num-workers", type=click.IntRange(min=0), help="Worker processes; by default, as the machine allows.")
@click.option("--compare-splits/--no-compare-splits", default=True, help="Look at the dataset's other splits too.")
def command(config: ConfigChoice | None, data: Data | None, everything: bool, as_json: bool, **options: Any) -> None:
    """Read a whole dataset and list its problems.

    With a CONFIG, a preset or a YAML file, each record also goes through that recipe. The exit code is 1 if
    training would fail, and otherwise 0.
    """
    try:
        report = _check(config, data, options)
    except (DataError, ConfigError, OSError) as error:
        if as_json:
            click.echo(json.dumps({"version": VERSION, "would_fail": True, "error": str(error)}))
        raise
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(report)))
    else:
        for line in (*_findings(report, everything), *_statistics(report, everything), "", _verdict(report)):
            click.echo(printable(line))
    sys.exit(1 if report.would_fail else 0)


def _check(config: ConfigChoice | None, data: Data | None, options: dict[str, Any]) -> Report:
    from jaxinput.checking.scan import check  # It imports JAX, which `--help` need not wait for.

    if config is not None:
        resolved = config.resolve(data)
        options |= {key: value for key, value in resolved.loader_options.items() if key in ("mode", "on_error")}
        return check(resolved.open_source(), resolved.recipe, **options)
    if data is None:
        raise click.UsageError("Give --data PATH, or a CONFIG that names its data.")
    return check(data.open(), **options)


def _statistics(report: Report, everything: bool) -> Iterator[str]:
    if files := report.files:
        yield f"Files      {files.used:,} used, {sum(each.count for each in files.left):,} left"
        for each in files.left:
            examples = ", ".join(each.examples if everything else each.examples[:1])
            yield f"{each.count:>10,} {each.reason}, such as {examples}"
    yield f"Records    {report.records:,}"
    if report.heights and report.widths:
        yield f"Heights    {_range(report.heights)}"
        yield f"Widths     {_range(report.widths)}"
    if spread := report.instances_per_record:
        yield f"Instances  {report.instances:,}"
        yield f"Per image  {_range(spread)}; the most are in record {report.fullest_record}"
        yield f"Empty      {report.records_without_instances:,} (images without instances)"
    shown = report.classes
    if len(shown) > _CLASSES_SHOWN and not everything:
        shown = [each for each in sorted(shown, key=lambda each: -each.instances)[:_CLASSES_SHOWN] if each.instances]
    if shown:
        yield ""
        yield f"{'Class':>6} {'Count':>10} {'Records':>10}  Name"
        yield from (f"{each.id:>6} {each.instances:>10,} {each.records:>10,}  {each.name or ''}" for each in shown)
    if len(shown) < len(report.classes):
        yield f"... and {len(report.classes) - len(shown):,} rarer classes (--all lists them)"


def _range(spread: Spread) -> str:
    return f"{spread.least:,} to {spread.most:,}, median {spread.median:,}"


def _findings(report: Report, everything: bool) -> Iterator[str]:
    titles = {"error": "Error", "warning": "Warning", "config": "The config"}
    for severity, title in titles.items():
        kinds: dict[str, list[Finding]] = collections.defaultdict(list)
        for finding in report.findings:
            if finding.severity == severity and finding.index is None:
                yield from (f"{title}: {finding.message}", "")
            elif finding.severity == severity:
                kinds[finding.kind].append(finding)
        for kind, cases in kinds.items():
            yield f"{title}: {kind} ({sum(case.count for case in cases):,} in {_records(len(cases))})"
            shown = cases if everything or severity == "error" else cases[:_CASES_SHOWN]
            yield from (f"  {case.where}: {case.message}" for case in shown)
            if len(shown) < len(cases):
                yield f"  ... and {len(cases) - len(shown):,} more (--all lists them)"
            yield ""


def _verdict(report: Report) -> str:
    if any(finding.severity == "error" and finding.index is None for finding in report.findings):
        return "This dataset cannot train."
    if not report.bad_records:
        return "No record would stop training."
    bad = f"{report.bad_records:,} of {_records(report.records)}"
    return f"Training would fail on {bad}." if report.would_fail else f"Training would skip {bad}."


def _records(count: int) -> str:
    return f"{count:,} record{'s' * (count != 1)}"
