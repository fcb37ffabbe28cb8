"""Renders how a saved export was read."""

from collections import Counter
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from haltwire.cli.output.report import build_label_grid, build_table, render_heading
from haltwire.common.formatting import format_count, strip_control_characters
from haltwire.common.money import format_amount
from haltwire.reports.telemetry_check import IGNORED, TelemetryCheck

_MAX_KINDS = 40
_MAX_IGNORED_KINDS = 10
_MAX_DEAD_LETTERS = 5
_GAP_ALERTS = ("telemetry_gap", "unpriced_model")


def render_telemetry_check(result: TelemetryCheck) -> Iterator[RenderableType]:
    if result.kinds:
        yield from _render_kinds(result)
    alert_counts = Counter(alert.name for alert in result.alerts if alert.name not in _GAP_ALERTS)
    yield build_label_grid(
        [
            ["Tasks", f"{len(result.step_counts):,}, with {format_count(result.step_counts.total(), 'step')}"],
            ["Outcomes", _format_counts(result.outcomes)],
            ["Spend", format_amount(result.spend_usd)],
            ["Alerts", _format_counts(alert_counts)],
        ]
    )
    if result.dead_letters:
        yield render_heading(format_count(len(result.dead_letters), "invalid record"))
        for dead_letter in result.dead_letters[:_MAX_DEAD_LETTERS]:
            yield Text(strip_control_characters(f"{dead_letter.source}: {dead_letter.reason}"))
    if gaps := dict.fromkeys(alert.summary for alert in result.alerts if alert.name in _GAP_ALERTS):
        yield render_heading("Gaps")
        yield from (Text(summary, "yellow") for summary in gaps)
    elif result.step_counts:
        yield Text("\nNo gaps.")
    else:
        yield Text("\nNo record is a model call, a tool call or an agent run, so nothing would be monitored.", "yellow")


def _render_kinds(result: TelemetryCheck) -> Iterator[RenderableType]:
    kinds = result.kinds.most_common()
    displayed = [item for item in kinds if item[0].role != IGNORED][:_MAX_KINDS]
    displayed += [item for item in kinds if item[0].role == IGNORED][:_MAX_IGNORED_KINDS]
    rows = (
        [f"{count:,}", *map(strip_control_characters, (kind.name, kind.source)), kind.role, ", ".join(kind.fields)]
        for kind, count in displayed
    )
    yield build_table(("Count", "Span", "Sender", "Read as", "With"), rows, numeric_columns=range(1))
    omitted_count = len(kinds) - len(displayed)
    yield Text(f"and {format_count(omitted_count, 'other kind')}\n" if omitted_count else "", "dim")


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common()) or "none"
