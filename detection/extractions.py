"""Builds the fleet message for one extraction."""

from msgspec import json
from xxhash import xxh32_intdigest

from haltwire.common.digests import hash_result
from haltwire.common.urls import is_sign_in_url, remove_page_path
from haltwire.detection.detector import DetectionContext
from haltwire.detection.fleet_messages import ExtractionReported
from haltwire.detection.task import Task
from haltwire.schemas.events import Event
from haltwire.state.cache import BoundedDict

_MAX_RESULT_LENGTH = 200


class ExtractionReporter:
    def __init__(self, context: DetectionContext) -> None:
        self._output, self._clock, self._evidence = context.output, context.clock, context.evidence
        self._excerpts = BoundedDict[int, str]()
        """By result hash. Masking is slow, so an excerpt stays empty until its result occurs a second time."""

    def report_extraction(self, task: Task, event: Event, time: float) -> None:
        is_empty, is_historic = not event.items, self._clock.is_historic(task, time)
        step = task.last_step if is_empty and task.recent_steps else None
        message = ExtractionReported(
            task.task_type, time, task.id, task.root_id, task.labels, is_historic, is_empty, step, event.items or 0
        )
        if event.type == "step":
            # A task's first extraction is often a list, and the later ones its entries.
            message.series_key = f"{'later' if task.item_count else 'first'} {task.last_step[2]}"
            task.item_count += message.item_count
        if not is_empty and (event.digest or event.result):
            # `event.sealed` is not used: each client process salts it differently.
            message.result_hash = xxh32_intdigest(
                (event.digest or hash_result(remove_page_path(event.result or "", event.url or ""))).encode()
            )
            # After a redirect to a sign-in page, `url` no longer tells which page was requested.
            has_address = not is_sign_in_url(event.url) if event.url else event.args
            message.page_hash = xxh32_intdigest(json.encode((event.url, event.args, None if has_address else task.id)))
            message.result = self._get_excerpt(message.result_hash, event, time)
        self._output.messages.append(message)

    def _get_excerpt(self, result_hash: int, event: Event, time: float) -> str:
        excerpt = self._excerpts.get(result_hash)
        if excerpt is None:
            return self._excerpts.put(result_hash, "")
        if not excerpt and event.result:
            step = self._evidence.mask_step(0, time, event, _MAX_RESULT_LENGTH)
            return self._excerpts.put(result_hash, step["result"])
        return excerpt
