"""Renders a spend report as a table."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from haltwire.common.formatting import format_count, strip_control_characters
from haltwire.common.money import format_amount
from haltwire.operations.spend_csv import list_key_cells, list_key_columns
from haltwire.schemas.api.spend import SpendReport

UNLABELLED = "(unlabelled)"


def render_spend(report: SpendReport) -> Iterator[RenderableType]:
    days = (
        f"on {report.first_day}"
        if report.first_day == report.last_day
        else f"from {report.first_day} to {report.last_day}"
    )
    total = "about " * report.incomplete + format_amount(report.total_usd)
    yield Text.assemble(
        (total, "bold"), f" spent {days} ({report.timezone}), {format_count(report.total_tokens, 'token')}"
    )
    if report.rows and (report.by or report.daily):
        table = Table(box=None, pad_edge=False)
        for name in list_key_columns(report):
            table.add_column(Text(strip_control_characters(name)), overflow="fold")
        for name in ("Spent", "Share", "Tokens"):
            table.add_column(name, justify="right", no_wrap=True)
        for row in report.rows:
            share = f"{row.spent_usd / report.total_usd:.1%}" if report.total_usd else ""
            cells = (*list_key_cells(row, UNLABELLED), format_amount(row.spent_usd), share, f"{row.tokens:,}")
            table.add_row(*map(Text, cells), style="dim" if row.remainder else None)
        yield table
    if any(row.remainder for row in report.rows):
        yield Text(f"There are {report.group_count:,} groups. To list more, use --limit or --csv.", "dim")
    yield from (Text(strip_control_characters(note), "yellow") for note in report.notes)
