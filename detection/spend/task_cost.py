"""Computes the cost of each event, and adds it to the task, its task tree and the daily totals."""

from haltwire.common.money import NANO_PER_USD
from haltwire.common.pricing import (
    PRICE_INTERVAL_S,
    PriceCatalog,
    Tiers,
    TokenCounts,
    add_details,
    compute_call_cost,
    compute_signed_cost,
    subtract_details,
    subtract_tokens,
)
from haltwire.detection.detector import DetectionContext
from haltwire.detection.fleet_messages import (
    SPEND_PARTITION_KEY,
    ModelCallReported,
    UnpricedModelUsed,
    get_call_partition_key,
)
from haltwire.detection.spend.aggregator import SpendAggregator
from haltwire.detection.spend.call_log import record_own_call, record_span_call
from haltwire.detection.spend.label_gaps import LabelGaps
from haltwire.detection.spend.task_halts import TaskHalts
from haltwire.detection.task import ReportedTotals, Task
from haltwire.detection.telemetry_gaps import TelemetryGapReporter
from haltwire.schemas.events import Event
from haltwire.state.cache import BoundedDict, BoundedSet
from haltwire.state.calendar import get_local_day
from haltwire.state.table import Table

_MAX_MODELS = 1000
_MAX_UNMETERED_STEPS = 3


class TaskCostTracker:
    def __init__(self, context: DetectionContext, tasks: Table[Task]) -> None:
        config = context.config
        self.label_gaps = LabelGaps(context, tasks.rows)
        self.aggregator = SpendAggregator(config, self.label_gaps)
        self.input_tokens = self.output_tokens = 0
        self._zone = config.zone
        self._output = context.output
        self._clock = context.clock
        self._mask_name = context.evidence.mask_name
        self.halts = TaskHalts(context, tasks)
        self._min_spend_nano_usd, self._commands = self.halts.min_spend_nano_usd, context.commands
        self._gaps, self._has_budgets = TelemetryGapReporter(context), bool(config.budgets)
        self._types_with_totals = BoundedSet[str]()
        """The task types that report their usage only at the end."""
        self._prices = PriceCatalog(config.prices, config.fallback_price)
        self._tiers_by_model = BoundedDict[str | tuple[str, str], Tiers](_MAX_MODELS)
        """By model, or by model and provider. No price changes between `_interval_start` and `_interval_end`."""
        self._get_cached_tiers = self._tiers_by_model.get
        self._interval_start = self._interval_end = 0.0
        self._reported_unpriced = BoundedSet[tuple[str, str, bool]](_MAX_MODELS)

    def charge_step(self, task: Task, root: Task, event: Event, time: float) -> tuple[int, int]:
        """Return the nano-dollars and the tokens that `event` added to the task."""
        input_, output = event.input_tokens or 0, event.output_tokens or 0
        cache_read, cache_write = event.cache_read_tokens or 0, event.cache_write_tokens or 0
        if (event.model or event.provider) and (event.model != task.model or event.provider != task.provider):
            self._set_model(task, event)
        if input_ or output or cache_read or cache_write or event.usage_details:
            if not (record_span_call if event.span else record_own_call)(task, input_, output):
                return 0, 0
            if event.traced:
                self._report_traced_call(task, event, time)
            task.input_tokens += input_
            task.output_tokens += output
            self.input_tokens += input_
            self.output_tokens += output
            tokens, model = input_ + output, task.model
            if cache_read or cache_write:
                task.cache_read_tokens += cache_read
                task.cache_write_tokens += cache_write
                tokens = _count_tokens((input_, output, cache_read, cache_write))
            # Fast path for a single call with cached rates. A usage event without an action may sum several calls.
            if (
                event.cost_usd is None
                and event.usage_details is None
                and event.service_tier is None
                and event.action
                and input_ >= 0
                and output >= 0
                and self._interval_start <= time < self._interval_end
                and (tiers := self._get_cached_tiers((task.model, task.provider) if task.provider else task.model))
            ):
                rates = tiers[0]
                if cache_read or cache_write or input_ <= rates.input_threshold:
                    cost = compute_call_cost(tiers, input_, output, cache_read, cache_write)
                else:
                    cost = (input_ * rates.input + output * rates.output + rates.request + 500) // 1000
            else:
                cost = self._price_step(task, root, event, (input_, output, cache_read, cache_write), time)
        elif event.cost_usd:
            cost = round(event.cost_usd * NANO_PER_USD)
            task.tokenless_spend_nano_usd += cost
            tokens, model = 0, task.model if event.model else ""
        else:
            if event.usage is not None:
                self._report_unreadable_usage(task, time)
            elif event.model and not (task.input_tokens or event.error or event.span) and event.cost_usd is None:
                task.unmetered_step_count += 1
                if task.unmetered_step_count == _MAX_UNMETERED_STEPS:
                    self._report_missing_tokens(task, time)
            return 0, 0
        task.spend_nano_usd += cost
        self.aggregator.add_spend(task, cost, tokens, time, model)
        root.tree_spend_nano_usd += cost
        root.tree_tokens += tokens
        if task.reported_totals:
            cost_delta, token_delta = self._charge_remainder(task, root, task.reported_totals)
            cost, tokens = cost + cost_delta, tokens + token_delta
        if root.tree_spend_nano_usd > self._min_spend_nano_usd or self._commands.drain_count:
            self.halts.on_charge(root, task, cost, tokens, time)
        return cost, tokens

    def charge_end(self, task: Task, root: Task, event: Event, time: float) -> tuple[int, int]:
        """Return the nano-dollars and the tokens that `event` added to those of the task's steps."""
        counts = (event.input_tokens, event.output_tokens, event.cache_read_tokens, event.cache_write_tokens)
        if event.provider or (event.model and self._mask_name(event.model) != task.model):
            self._set_model(task, event)
        if event.cost_usd is None and not any(counts) and not event.usage_details:
            if event.usage is not None:
                self._report_unreadable_usage(task, time)
            elif task.unmetered_step_count:
                self._report_missing_tokens(task, time)
            return 0, 0
        if task.unmetered_step_count:
            self._types_with_totals.put(task.task_type)
        task.reported_totals = ReportedTotals(
            None if event.cost_usd is None else round(event.cost_usd * NANO_PER_USD),
            (counts[0] or 0, counts[1] or 0, counts[2] or 0, counts[3] or 0),
            service_tier=event.service_tier and self._mask_name(event.service_tier),
            usage_details=event.usage_details,
            model=task.model,
        )
        cost, tokens = self._charge_remainder(task, root, task.reported_totals)
        self.halts.on_charge(root, task, cost, tokens, time)
        return cost, tokens

    def _set_model(self, task: Task, event: Event) -> None:
        if event.model:
            task.model = self._mask_name(event.model)
        provider = event.provider and self._mask_name(event.provider)
        if provider != task.provider:
            task.provider, task.spend_day = provider, ""  # the spend key changes

    def _price_step(self, task: Task, root: Task, event: Event, tokens: TokenCounts, time: float) -> int:
        if details := event.usage_details:
            task.usage_details = add_details(task.usage_details, details)
        if event.cost_usd is not None:
            return round(event.cost_usd * NANO_PER_USD)
        tiers = self._get_tiers(task, time, event.service_tier, bool(details))
        cost = compute_signed_cost(tiers if event.action else tiers[-1:], tokens, details)
        if tiers is self._prices.fallback:
            root.tree_fallback_nano_usd += cost
        return cost

    def _charge_remainder(self, task: Task, root: Task, totals: ReportedTotals) -> tuple[int, int]:
        """Charge the part of `totals` that no step has reported, and return the change in nano-dollars and tokens.

        A late step reduces that part.
        """
        step_tokens = (task.input_tokens, task.output_tokens, task.cache_read_tokens, task.cache_write_tokens)
        input_, output, _, _ = remaining_tokens = subtract_tokens(totals.tokens, step_tokens)
        details = subtract_details(totals.usage_details, task.usage_details)
        cost, tiers = 0, None
        if totals.cost_nano_usd is not None:
            cost = totals.cost_nano_usd - task.spend_nano_usd
        elif any(remaining_tokens) or details or totals.charged_nano_usd:
            tiers = self._get_tiers(task, task.ended_at, totals.service_tier, bool(details))
            if any(remaining_tokens) or details:
                cost = compute_call_cost(tiers[-1:], *remaining_tokens, details) - task.tokenless_spend_nano_usd
        delta = max(0, cost) - totals.charged_nano_usd
        self.input_tokens += input_ - totals.charged_tokens[0]
        self.output_tokens += output - totals.charged_tokens[1]
        token_delta = _count_tokens(remaining_tokens) - _count_tokens(totals.charged_tokens)
        totals.charged_nano_usd += delta
        totals.charged_tokens = remaining_tokens
        if delta or token_delta:
            self.aggregator.add_spend(task, delta, token_delta, task.ended_at, totals.model or "")
            root.tree_spend_nano_usd += delta
            root.tree_tokens += token_delta
            if tiers is self._prices.fallback:
                root.tree_fallback_nano_usd += delta
        return delta, token_delta

    def _get_tiers(self, task: Task, time: float, service_tier: str | None, has_details: bool) -> Tiers:
        """Return the rates of the task's last model at `time`, or the fallback rates if it has no price."""
        if not (tiers := self._prices.get_tiers(task.model, time, task.provider, service_tier, has_details)):
            self._report_unpriced_model(task, time)
            return self._prices.fallback
        if not self._interval_start <= time < self._interval_end:
            self._tiers_by_model.clear()
            self._interval_start = time // PRICE_INTERVAL_S * PRICE_INTERVAL_S
            self._interval_end = self._interval_start + PRICE_INTERVAL_S
        if not service_tier:
            self._tiers_by_model.put((task.model, task.provider) if task.provider else task.model, tiers)
        return tiers

    def _report_traced_call(self, task: Task, event: Event, time: float) -> None:
        tokens, call_id = (event.input_tokens or 0, event.output_tokens or 0), event.id or str(task.step_count)
        self._output.messages.append(
            ModelCallReported(get_call_partition_key(tokens[0]), time, task.id, None, call_id[:100], tokens, "client")
        )

    def _report_missing_tokens(self, task: Task, time: float) -> None:
        if not (task.spend_nano_usd or task.input_tokens) and task.task_type not in self._types_with_totals:
            summary = (
                f"Tasks of type {task.task_type or '(none)'} report model calls without token counts, so their spend "
                "is not counted; send usage on each step, and request it in streams with stream_options.include_usage"
            )
            self._gaps.report_gap(
                task, time, "tokens", {"task_type": task.task_type}, summary, affects_budget=self._has_budgets
            )

    def _report_unreadable_usage(self, task: Task, time: float) -> None:
        summary = (
            f"Tasks of type {task.task_type or '(none)'} send a usage object with no known token count, so those calls "
            "are charged $0; send the provider's object unchanged, or input_tokens and output_tokens"
        )
        labels = {"task_type": task.task_type}
        self._gaps.report_gap(task, time, "usage", labels, summary, affects_budget=self._has_budgets)

    def _report_unpriced_model(self, task: Task, time: float) -> None:
        model, day = task.model or "(none)", get_local_day(time, self._zone)
        is_historic = self._clock.is_historic(task, time)
        if self._reported_unpriced.put((model, day, is_historic)):
            self._output.messages.append(UnpricedModelUsed(SPEND_PARTITION_KEY, time, model, day, task.id, is_historic))


def _count_tokens(counts: TokenCounts) -> int:
    """Cache reads and writes are part of the input, unless they exceed it."""
    input_, output, cache_read, cache_write = counts
    cached = cache_read + cache_write
    return input_ + output + (cached if cached > input_ >= 0 else 0)
