"""The CPU time of the loop detector for each step, and of learning for each task: `python -m benchmarks.loop`."""

import random
import time
from collections.abc import Callable

from haltwire.detection.baselines.learner import BaselineLearner
from haltwire.detection.detector import DetectionContext
from haltwire.detection.detectors.loop import Loop
from haltwire.detection.fleet_messages import TaskEnded
from haltwire.detection.task import Task
from haltwire.schemas.config import Config
from haltwire.schemas.events import Event

STEPS_PER_TASK = 12
TASK_COUNT = 500
ROUNDS = 15
TEXT = "price stock item order total page results cart delivery "

STEP_FIELDS: dict[str, Callable[[int], dict[str, object]]] = {
    "new call, new result": lambda n: {"target": f"#row-{n}", "args": {"index": n}, "result": f"{TEXT}{n}"},
    "the same with 2 KB": lambda n: {"target": f"#row-{n}", "args": {"index": n}, "result": f"{TEXT * 36}{n}"},
    "model call": lambda n: {"model": "gpt-4o", "input_tokens": 900, "output_tokens": 40},
    "new call, known result": lambda n: {"args": {"id": n}, "result": "OK"},
    "known call, new digest": lambda n: {"target": "a.next", "digest": str(n)},
    "known call, new result": lambda n: {"target": "a.next", "result": f"{TEXT}{n}"},
}


def measure_fastest_s(run_round: Callable[[], None]) -> float:
    durations = []
    for _ in range(ROUNDS):
        start_time = time.process_time()
        run_round()
        durations.append(time.process_time() - start_time)
    return min(durations)


def measure_step_us(get_fields: Callable[[int], dict[str, object]]) -> float:
    config = Config()
    on_step = Loop("loop", config.detectors.loop, DetectionContext(config)).on_step
    events = [Event(type="step", task_id="t", action="call", **get_fields(n)) for n in range(STEPS_PER_TASK)]

    def run_round() -> None:
        for _ in range(TASK_COUNT):
            task = Task("t", "t", 0)
            for event in events:
                on_step(task, event, 0)

    return measure_fastest_s(run_round) / (TASK_COUNT * STEPS_PER_TASK) * 1e6


def measure_learning_us() -> float:
    learner, rng = BaselineLearner("step_anomaly", DetectionContext(Config())), random.Random(0)
    step_counts = (int(rng.lognormvariate(2.5, 0.5)) + 1 for _ in range(5000))
    messages = [TaskEnded("price", 0, "t", "t", {}, False, "success", count, "") for count in step_counts]

    def run_round() -> None:
        for message in messages:
            learner.on_task_ended(message, 0)

    return measure_fastest_s(run_round) / len(messages) * 1e6


def main() -> None:
    for name, get_fields in STEP_FIELDS.items():
        print(f"{name:<26}{measure_step_us(get_fields):>6.2f} µs a step")
    print(f"{'learning':<26}{measure_learning_us():>6.2f} µs a successful task")


if __name__ == "__main__":
    main()
