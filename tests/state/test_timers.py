import math
import random

import pytest

from haltwire.state import timers
from haltwire.state.timers import TimerQueue


def pop_from_model(model, is_due):
    timer = min(((deadline, key) for key, deadline in model.items() if is_due(deadline)), default=None)
    if timer:
        del model[timer[1]]
    return timer


@pytest.mark.parametrize("max_excess_entries", [0, 10_000])
@pytest.mark.parametrize("seed", range(10))
def test_timer_queue_with_random_operations_matches_dict_model(seed, max_excess_entries, monkeypatch):
    monkeypatch.setattr(timers, "_MAX_EXCESS_ENTRIES", max_excess_entries)
    rng = random.Random(seed)
    model = {key: rng.randrange(20) for key in "abc"}
    queue = TimerQueue(model)
    for _ in range(2000):
        key, time = rng.choice("abcdefgh"), rng.randrange(20)
        match rng.choice(["schedule", "schedule", "reschedule", "reschedule", "cancel", "due", "before", "restore"]):
            case "schedule":
                queue.schedule_timer(key, time)
                model[key] = min(time, model.get(key, math.inf))
            case "reschedule":
                queue.reschedule_timer(key, time)
                model[key] = time
            case "cancel":
                queue.cancel_timer(key)
                model.pop(key, None)
            case "due":
                timer = queue.pop_due(time)
                assert timer == pop_from_model(model, time.__ge__)
                assert timer or queue.next_deadline > time
            case "before":
                timer = queue.pop_before(time)
                assert timer == pop_from_model(model, time.__gt__)
                assert timer or queue.next_deadline >= time
            case "restore" if rng.random() < 0.1:
                queue = TimerQueue(queue.deadlines)
        assert queue.deadlines == model
        assert queue.next_deadline <= min(model.values(), default=math.inf)
    assert list(iter(queue.pop_due, None)) == sorted((deadline, key) for key, deadline in model.items())
    assert queue.next_deadline == math.inf


def test_timer_queue_with_many_cancelled_timers_keeps_heap_bounded(monkeypatch):
    monkeypatch.setattr(timers, "_MAX_EXCESS_ENTRIES", 100)
    queue = TimerQueue({"remaining": 5000})
    for index in range(2000):
        queue.schedule_timer(str(index), index)
        queue.cancel_timer(str(index))
        assert len(queue._heap) <= 104
    assert list(iter(queue.pop_due, None)) == [(5000, "remaining")]
