"""The query and the report of `haltwire spend` and `GET /api/spend`."""

from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import AwareDatetime, BeforeValidator, Field, model_validator

from haltwire.schemas.api.requests import Name, RequestModel, Scope
from haltwire.schemas.records import Record

DEFAULT_DAY_COUNT = 30


def _split_names(value: object) -> object:
    """Also accept `team,customer`."""
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list):
        return value
    return list(dict.fromkeys(name.strip() for text in texts for name in str(text).split(",")))


class SpendQuery(RequestModel):
    since: str | None = None
    """A date, a time, or a duration before now. Its whole local day is included. Default: the last 30 days."""
    until: str | None = None
    """Likewise. A date includes that day. Default: now."""
    by: Annotated[list[Name], Field(max_length=16), BeforeValidator(_split_names)] = []
    """The labels to group by. `day` has the effect of `daily`."""
    daily: bool = False
    """Whether each day has its own rows."""
    match: Scope = {}
    """Count only spend with these labels. An empty value selects spend that lacks the label."""
    limit: int | None = Field(None, ge=1)
    """List only this many groups, those with the highest spend in the whole range. The rest form a remainder row."""

    @model_validator(mode="before")
    @classmethod
    def _move_day(cls, fields: Any) -> Any:
        names = _split_names(fields.get("by")) if isinstance(fields, dict) else None
        if isinstance(names, list) and "day" in names:
            return fields | {"by": [name for name in names if name != "day"], "daily": True}
        return fields

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        if {"task_id", "root_id"} & {*self.by, *self.match}:
            raise ValueError("spend is grouped by labels, not by task_id or root_id; use `haltwire report` for tasks")
        return self


class SpendRow(Record):
    day: date | None
    """Set if the query is `daily`."""
    labels: dict[str, str]
    """A value is empty for spend that lacks the label, and `(other)` for spend whose value is not listed."""
    spent_usd: float
    tokens: int
    remainder: bool = False
    """Whether this row sums the groups beyond the query's `limit`."""


class SpendReport(Record):
    first_day: date
    last_day: date
    timezone: str
    by: list[str]
    daily: bool
    source: Literal["totals", "input"]
    """`input` if a label is not in the stored totals, so that events were read from the input topics."""
    input_since: AwareDatetime | None = None
    """With the source `input`, the time of the earliest event that was read."""
    rows: list[SpendRow]
    """By day, then by descending spend. They add up to the total."""
    total_usd: float
    total_tokens: int
    group_count: int
    """The number of combinations of `by` values, including those in the remainder."""
    incomplete: bool
    """Whether some spend is estimated at the fallback price, or `input_lost` is true."""
    input_lost: bool
    notes: list[str]
    """A sentence for each reason why the totals may be inexact or partial."""
