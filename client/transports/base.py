"""The transport protocol that the Kafka and HTTP transports implement."""

from collections.abc import Sequence
from threading import Event
from typing import Protocol

from haltwire.client.encoder import EncodedEvent
from haltwire.common.commands import CommandSet
from haltwire.schemas.masking_policy import MaskingPolicy


class RetriableError(Exception):
    """A retriable failure of the broker or worker."""

    def __init__(self, reason: str, retry_after_s: float = 0) -> None:
        super().__init__(reason)
        self.retry_after_s = retry_after_s


class CredentialsRejectedError(RetriableError):
    """It is retried like any other failure, since the server's credentials may be in the middle of a rotation."""


class Transport(Protocol):
    """One thread sends and another polls. Both calls may block, and the caller retries on any exception."""

    age_s: int
    """How old the commands of the last poll were. It is above 0 if they came from a worker that cannot reach Kafka."""
    masking_policy: MaskingPolicy | None
    """The engine's settings that the client must apply. No event is encoded while it is None."""

    def send_batch(self, batch: Sequence[EncodedEvent], closed: Event) -> list[str]:
        """Deliver `batch`, aborting once `closed` is set. Return a reason for each permanently rejected event."""

    def poll_commands(self) -> CommandSet | None:
        """Block briefly for changes. Return the complete set of commands, or None if it is unchanged."""

    def close(self) -> None: ...
