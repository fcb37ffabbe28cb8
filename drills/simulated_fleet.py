"""A simulated fleet that uses the real client: healthy agents, and faults to inject."""

import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import Self

from haltwire.client import Client, Drained, Halted, Memory, Stopped, Task

OFFLINE_TIMEOUT_S = 10
SHOP_HOSTS = ("shop.example", "market.example", "bazaar.example")


class _FleetShutdown(BaseException):
    """Unwinds an agent's thread at fleet shutdown. Its task ends as `aborted`, as on `KeyboardInterrupt`."""


class Agent:
    """One simulated agent, which runs on its own thread."""

    def __init__(self, fleet: Fleet, seed: float) -> None:
        self.random = Random(seed)
        self.task_ids: deque[str] = deque(maxlen=100)
        self.is_stopped = False
        """Whether a halt or a drain has stopped this agent."""
        self._fleet = fleet

    def run_job(self, job: Callable[[Agent], None], repeat: bool) -> None:
        with suppress(_FleetShutdown):
            while True:
                try:
                    job(self)
                except Stopped:
                    self.is_stopped = True
                if not repeat:
                    return
                self.sleep_steps()

    @contextmanager
    def start_task(self, task_type: str, url: str | None = None) -> Iterator[Task]:
        with self._fleet.client.task(task_type, id=self._fleet.generate_task_id(task_type), url=url) as task:
            self.is_stopped = False
            self.task_ids.append(task.id)
            yield task

    def sleep_steps(self, step_count: float = 1) -> None:
        if self._fleet.shutdown_event.wait(step_count * self._fleet.step_duration_s * self.random.uniform(0.6, 1.4)):
            raise _FleetShutdown

    def report_planning_step(self, task: Task, plan: str) -> None:
        input_tokens = self.random.randint(600, 1400)
        task.step(
            "plan", result=plan, model="small", input_tokens=input_tokens, output_tokens=40, cost_usd=input_tokens / 1e7
        )
        self.sleep_steps()


def check_price(agent: Agent) -> None:
    url = f"https://{agent.random.choice(SHOP_HOSTS)}/item/{agent.random.randint(100, 999)}"
    with agent.start_task("price", url) as task:
        agent.report_planning_step(task, "open the page and read the price")
        for action, target, result in (("navigate", None, "product page"), ("click", "#accept-cookies", "banner gone")):
            task.step(action, target=target, url=url, result=result)
            agent.sleep_steps()
        task.step("extract", target=".price", result=f"${agent.random.uniform(5, 90):.2f}", items=1)


def crawl_catalogue(agent: Agent) -> None:
    """Repeats one click without looping: each click returns a new page."""
    with agent.start_task("catalogue", f"https://{agent.random.choice(SHOP_HOSTS)}/all") as task:
        agent.report_planning_step(task, "page through the listing")
        for page in range(2, agent.random.randint(8, 12)):
            task.step("click", target="a.next", result=f"page {page}", items=agent.random.randint(18, 24))
            agent.sleep_steps()


def book_table(agent: Agent, is_confirmed: bool = True) -> None:
    """Repeats one poll without looping: each poll returns a different result."""
    with agent.start_task("booking", "https://tables.example/new") as task:
        agent.report_planning_step(task, "fill in the form, submit it and wait")
        task.step("submit", target="#booking", args={"guests": agent.random.randint(2, 6)}, result="200 OK", goal=True)
        for percent in (25, 50, 75, 100):
            agent.sleep_steps()
            task.step("check_status", target="#progress", result=f"{percent}% done")
    task.verdict(is_confirmed, source="bookings database")


def repeat_click(agent: Agent) -> None:
    with agent.start_task("price", "https://shop.example/item/417") as task:
        for _ in range(10):
            task.step("click", target="#accept-cookies", result="banner still showing")
            agent.sleep_steps()
        task.end("failed")


def extract_no_items(agent: Agent) -> None:
    for _ in range(3):
        with agent.start_task("catalogue", "https://outlet.example/all") as task:
            agent.sleep_steps()
            task.step("extract", target=".product-card", result="200 OK", items=0)


def extract_items(agent: Agent) -> None:
    """A non-empty extraction, which resets the empty streak so that its alert can fire again."""
    with agent.start_task("catalogue", "https://outlet.example/all") as task:
        task.step("extract", target=".product-tile", result="200 OK", items=24)


def read_sign_in_pages(agent: Agent) -> None:
    """Reads articles until its session expires. Each later page is the sign-in page, and its task still succeeds."""
    for index, number in enumerate(agent.random.sample(range(1000, 9999), k=42)):
        url = f"https://library.example/article/{number}"
        with agent.start_task("article", url) as task:
            result = f"The text of article {number}" if index < 30 else "Sign in to continue reading"
            task.step("extract", url=url, result=result, items=1)
        agent.sleep_steps(0.1)


def navigate_randomly(agent: Agent) -> None:
    with agent.start_task("price", "https://market.example/") as task:
        for category in agent.random.sample(range(100, 999), k=16):
            task.step("navigate", url=f"https://market.example/category/{category}", result=f"category {category}")
            agent.sleep_steps(0.5)
        task.end("failed")


def exceed_budget(agent: Agent) -> None:
    """Resends its accumulated context with every model call, until it is halted."""
    with agent.start_task("research") as task:
        for source in count(1):
            input_tokens = min(900_000, 30_000 * source)
            task.step(
                "read",
                target=f"source {source}",
                model="large",
                input_tokens=input_tokens,
                cost_usd=input_tokens * 5 / 1e6,
            )
            agent.sleep_steps()


@dataclass(frozen=True)
class InjectedFault:
    alert_name: str
    """The name of the alert that `job` is expected to raise."""
    description: str
    job: Callable[[Agent], None]


FAULTS = (
    InjectedFault("loop", "A cookie banner will not close, and an agent keeps clicking it.", repeat_click),
    InjectedFault(
        "empty_streak", "A site changes its layout. Every page is 200 OK, with no products.", extract_no_items
    ),
    InjectedFault(
        "identical_results",
        "A session expires. Every task extracts the sign-in page, and succeeds.",
        read_sign_in_pages,
    ),
    InjectedFault(
        "false_success", "An agent reports a booking that never happened.", lambda agent: book_table(agent, False)
    ),
    InjectedFault("step_anomaly", "An agent loses its way, and never takes the same step twice.", navigate_randomly),
)
SCRAPER_FIX = InjectedFault("", "The scraper is repaired.", extract_items)
OVERSPEND_FAULT = InjectedFault(
    "budget_exceeded", "An agent resends its whole context with every model call.", exceed_budget
)
HEALTHY_JOBS: tuple[Callable[[Agent], None], ...] = (check_price, crawl_catalogue, book_table) * 2


class Fleet:
    """Runs the healthy agents for the duration of a `with` block. `seed` determines their steps, not their timing."""

    def __init__(self, target: str | Memory, *, step_duration_s: float, seed: int = 0) -> None:
        self.client = Client(
            target, agent="simulated", start_timeout_s=OFFLINE_TIMEOUT_S, max_offline_s=OFFLINE_TIMEOUT_S
        )
        self.step_duration_s = step_duration_s
        self.shutdown_event = threading.Event()
        self.healthy_agents: list[Agent] = []
        self._random = Random(seed)
        self._run_id = secrets.token_hex(2)  # keeps task ids unique across runs against the same engine
        self._task_numbers = count(1)
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        self.healthy_agents = [self._spawn_agent(job, repeat=True) for job in HEALTHY_JOBS]
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown_event.set()
        for thread in self._threads:
            thread.join()
        self.client.close()

    def verify_connection(self) -> None:
        """Run one task synchronously. Raises `Offline` if the engine is unreachable."""
        with suppress(Halted, Drained):
            check_price(Agent(self, seed=0))

    def inject_fault(self, fault: InjectedFault) -> Agent:
        return self._spawn_agent(fault.job, repeat=False)

    def generate_task_id(self, task_type: str) -> str:
        return f"{task_type}-{self._run_id}-{next(self._task_numbers)}"

    def _spawn_agent(self, job: Callable[[Agent], None], repeat: bool) -> Agent:
        agent = Agent(self, self._random.random())
        thread = threading.Thread(target=agent.run_job, args=(job, repeat), daemon=True)
        thread.start()
        self._threads = [*(other for other in self._threads if other.is_alive()), thread]
        return agent
