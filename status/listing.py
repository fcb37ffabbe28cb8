"""The filter, limit and cursor of a list query."""

from collections.abc import Callable, Iterable
from datetime import datetime
from heapq import nlargest

from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.matchers import Matcher, parse_matchers

PAGE_SIZE = 100
MAX_LIMIT = 10_000

type SortKey = tuple[int, datetime, str]
"""An item's rank, time and id. Lists are in descending order."""


def parse_filter(match: str) -> list[Matcher]:
    """Blank text has no matchers. Raises `HaltwireError`."""
    try:
        return parse_matchers([match] if match.strip() else [])
    except ValueError as error:
        raise HaltwireError(str(error)) from None


def validate_limit(limit: int, max_limit: int = MAX_LIMIT) -> None:
    if not 0 < limit <= max_limit:
        raise HaltwireError(f"limit must be between 1 and {max_limit:,}, got {limit}")


def select_page[T](
    items: Iterable[T], get_key: Callable[[T], SortKey], after: str, limit: int
) -> tuple[list[T], str | None]:
    """Return the first `limit` items after the cursor `after`, and the cursor of the next page if there is one.

    A cursor is a sort key and not an offset, so no item is skipped when earlier ones leave the list.
    """
    page = nlargest(limit + 1, filter_after_cursor(items, get_key, after), key=get_key)
    if len(page) <= limit:
        return page, None
    rank, time, item_id = get_key(page[limit - 1])
    return page[:limit], f"{rank}_{time.isoformat().replace('+00:00', 'Z')}_{item_id}"


def filter_after_cursor[T](items: Iterable[T], get_key: Callable[[T], SortKey], after: str) -> Iterable[T]:
    if not after:
        return items
    last_key = _parse_cursor(after)
    return (item for item in items if get_key(item) < last_key)


def _parse_cursor(cursor: str) -> SortKey:
    try:
        rank, time, item_id = cursor.split("_", 2)
        return int(rank), datetime.fromisoformat(time).astimezone(), item_id
    except ValueError, OverflowError:
        raise HaltwireError("after must be the `next` value of an earlier response") from None
