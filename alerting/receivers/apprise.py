"""Any service that Apprise supports: Feishu, DingTalk, WeCom, Teams, email and others."""

import asyncio
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from haltwire.alerting.messages import DeliveryFailure, Message
from haltwire.alerting.receivers import formatting
from haltwire.schemas.config import Config
from haltwire.schemas.errors import ConfigError
from haltwire.schemas.settings.receivers import Apprise
from haltwire.state.cache import BoundedDict

MAX_SAMPLE_ALERTS = 3

_MAX_PARTIAL_FAILURES = 4  # consecutive; further retries would delay the messages to the targets that work
_MAX_TEXT_BYTES = 1200  # leaves space for the title and links within WeCom's 2,048-byte limit
_NOTIFY_TYPES = {"critical": "failure", "warning": "warning", "info": "info", "resolved": "success"}
# Markup and escaping differ between services. All of them render these homoglyphs as plain text.
_HOMOGLYPHS = str.maketrans("<>@[]*`~", "‹›＠［］∗ˋ∼")


class AppriseSender:
    def __init__(self, destination: Apprise) -> None:
        try:
            import apprise
        except ImportError:
            raise ConfigError("requires the apprise extra: pip install 'haltwire[apprise]'") from None
        logging.getLogger("apprise").setLevel(logging.CRITICAL + 1)  # it logs URLs, which contain secrets
        self._service = apprise.Apprise()
        if not self._service.add(destination.url.get_secret_value()) or len(self._service) != 1:
            raise ConfigError("url: expected one URL that Apprise supports, such as feishu://TOKEN")
        # Apprise is blocking. One thread per destination keeps an unresponsive service from delaying others.
        self._executor = ThreadPoolExecutor(1, "apprise")
        self._service[0].retry = 0  # the outbox retries; Apprise's own retries would replace the tracker
        self._accepted_targets = BoundedDict[tuple[object, ...], set[Any]](100)
        self._partial_failure_count = 0

    async def send_message(self, message: Message, config: Config) -> DeliveryFailure | None:
        title, body = _neutralize_markup(formatting.format_title(message)), _format_body(message, config)
        notify_type = _NOTIFY_TYPES["resolved" if message.status == "resolved" else message.severity]
        # Apprise skips the targets that are in this set, and adds those that accept the message.
        key = (*message.group_keys, message.time)
        accepted_targets = self._accepted_targets.put(key, self._accepted_targets.get(key, set()))
        if await asyncio.wrap_future(
            self._executor.submit(self._send_notification, body, title, notify_type, accepted_targets)
        ):
            self._partial_failure_count = 0
            del self._accepted_targets[key]
            return None
        if not accepted_targets:
            return DeliveryFailure("the service did not accept the message; `apprise -vv` shows the cause")
        self._partial_failure_count += 1
        is_final = self._partial_failure_count >= _MAX_PARTIAL_FAILURES
        reason = "some of the URL's targets did not accept the message; `apprise -vv` lists them"
        return DeliveryFailure(reason, is_permanent=is_final, is_partial=is_final)

    async def close(self) -> None:
        self._executor.shutdown(wait=False)

    def _send_notification(self, body: str, title: str, notify_type: str, accepted_targets: set[Any]) -> bool:
        from apprise.plugins.base import _delivery_tracker

        with _delivery_tracker.set(accepted_targets):
            return bool(self._service.notify(body, title, notify_type, "text"))


def _format_body(message: Message, config: Config) -> str:
    samples = formatting.select_sample_alerts(message, MAX_SAMPLE_ALERTS)
    lines = [formatting.format_counts(message)]
    for index, alert in enumerate(samples):
        lines += ["", formatting.format_summary(alert, 300), formatting.format_label_line(alert)]
        lines += formatting.format_step_lines(alert) if index == 0 else []
    text = _neutralize_markup("\n".join(lines)).encode()[:_MAX_TEXT_BYTES].decode(errors="ignore")
    return "\n".join(
        [text, "", *(f"{title}: {url}" for title, url in formatting.build_all_links(samples[0], config).items())]
    )


def _neutralize_markup(text: str) -> str:
    return re.sub(r"(?<=\w)://", "[:]//", text.translate(_HOMOGLYPHS))
