"""Errors shared by several commands."""

from collections.abc import Iterator
from contextlib import contextmanager

from haltwire.schemas.errors import BrokerError, HaltwireError


def build_unreachable_error(brokers: str | None) -> HaltwireError:
    """Build the error for `brokers`, or for `--url` if it is None. The URL is omitted: it may contain a password."""
    if brokers:
        return BrokerError(f"cannot reach an engine on Kafka at {brokers}; has `haltwire run` been started there?")
    return HaltwireError("cannot reach the worker at --url; if it requires a token, set HALTWIRE_AGENT_TOKEN")


@contextmanager
def convert_file_errors(subject: object) -> Iterator[None]:
    """Convert an `OSError` to a `HaltwireError` whose message starts with `subject`, which is usually a path."""
    try:
        yield
    except OSError as error:
        raise HaltwireError(f"{subject}: {error.strerror}") from None
