"""Times every command and HTTP route on tiny input, and at two sizes ten times apart: `python -m benchmarks.scaling`.

Times are in milliseconds, and the least of a row's runs. CPU time is that of the command and the worker together.
`loop` is the most CPU time that the worker's event loop used during a run, and so bounds how long the row blocked it.
It is for the largest size. `benchmarks.scaling_fleet` says what a size means.
"""

import argparse
import asyncio
import json
import os
import random
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from string import Formatter
from typing import NamedTuple
from urllib.parse import urlsplit

from aiohttp.test_utils import make_mocked_request

from benchmarks.scaling_fleet import TOKENS, Fleet
from haltwire.cli.main import COMMANDS
from haltwire.schemas.config import Config
from haltwire.server.app import _create_app
from haltwire.streams.worker import Worker
from tests.support.examples import run_dev_engine
from tests.support.kafka import create_test_cluster
from tests.support.programs import HALTWIRE

MAX_RUNS = 5
ROW_DURATION_S = 0.5
"""A row is not run again once its runs have taken this long."""
HOOK_INPUT = json.dumps({"hook_event_name": "PreToolUse", "session_id": "s", "tool_name": "Bash", "tool_input": {}})

type Action = Callable[[], object]
"""The timed part of a run. It returns the command's `resource.struct_rusage`, if there is one."""


class Row(NamedTuple):
    name: str
    prepare: Callable[[Fleet], AbstractContextManager[Action]]
    has_size: bool = True


def fill_placeholders(template: str, fleet: Fleet) -> str:
    names = {name for _, name, _, _ in Formatter().parse(template) if name}
    return template.format_map({name: getattr(fleet, name) for name in names})


def build_command_row(template: str, *, has_size: bool = True, until_output: bool = False) -> Row:
    """With `until_output`, the command does not exit, and is timed up to its first line on standard error."""

    @contextmanager
    def prepare_command(fleet: Fleet) -> Iterator[Action]:
        command = [HALTWIRE, *shlex.split(fill_placeholders(template, fleet))]
        variables = TOKENS | ({"HALTWIRE_URL": fleet.url} if command[1] in ("hook", "exec") else {})

        def run_command() -> object:
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
            with subprocess.Popen(command, env=os.environ | variables, text=True, **streams) as process:
                process.stdin.write(HOOK_INPUT)
                process.stdin.close()
                output = process.stderr.readline() if until_output else process.stderr.read()
                if until_output:
                    process.terminate()
                _, status, usage = os.wait4(process.pid, 0)
            if status and not (until_output and os.WIFSIGNALED(status)):
                raise SystemExit(f"haltwire {template} failed: {output}")
            return usage

        yield run_command

    return Row(f"haltwire {template}", prepare_command, has_size)


def build_request_row(template: str, body: dict | Callable[[Fleet], bytes] | None = None, **headers: str) -> Row:
    """`template` is a method and a path. The values of `body` and `headers` may have placeholders too."""

    @contextmanager
    def prepare_request(fleet: Fleet) -> Iterator[Action]:
        method, path = fill_placeholders(template, fleet).split()
        options = {"headers": {key.replace("_", "-"): fill_placeholders(text, fleet) for key, text in headers.items()}}
        if callable(body):
            options["content"] = body(fleet)
        elif body:
            options["json"] = {
                name: fill_placeholders(value, fleet) if isinstance(value, str) else value
                for name, value in body.items()
            }

        def send_request() -> None:
            with fleet.api.http.stream(method, path, **options) as response:
                if response.is_error:
                    raise SystemExit(f"{template} failed: {response.read()[:500]}")
                if path != "/api/tail":  # which never ends
                    response.read()

        yield send_request

    return Row(template, prepare_request)


@contextmanager
def prepare_task_list_refresh(fleet: Fleet) -> Iterator[Action]:
    """An open page refreshes every 2 s, here after 1,000 steps a second."""
    fleet.api.http.get("/tasks")
    fleet.send_steps(random.choices(range(fleet.size), k=min(2000, fleet.size)))
    yield lambda: fleet.api.http.get("/tasks").raise_for_status()


@contextmanager
def prepare_long_polls(fleet: Fleet) -> Iterator[Action]:
    """One agent for each 200 tasks waits for a command, and none comes."""
    address, etag = urlsplit(fleet.url), fleet.api.http.head("/v1/commands").headers["ETag"]
    headers = f"Host: localhost\r\nAuthorization: Bearer {TOKENS['HALTWIRE_AGENT_TOKEN']}\r\nIf-None-Match: {etag}"
    with ExitStack() as stack:
        for _ in range(fleet.size // 200):
            connection = stack.enter_context(socket.create_connection((address.hostname, address.port)))
            connection.sendall(f"GET /v1/commands?changes=true&wait=3 HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        fleet.api.http.get("/healthz")
        yield partial(time.sleep, 1)


@contextmanager
def prepare_idle_second(fleet: Fleet) -> Iterator[Action]:
    yield partial(time.sleep, 1)


@contextmanager
def prepare_restart(fleet: Fleet) -> Iterator[Action]:
    fleet.stop_worker()
    yield fleet.start_worker


@contextmanager
def prepare_dev_start(fleet: Fleet) -> Iterator[Action]:
    with ExitStack() as stack:
        yield lambda: stack.enter_context(run_dev_engine("--log-level", "error"))


PROTOBUF = "application/x-protobuf"
OPERATOR_COMMANDS = [
    "status",
    "tasks",
    "history",
    "spend --by customer",
    "halt team=t{number} -r test",
    "export",
]
"""Each is timed through a worker's URL, and directly on Kafka."""
READ_PATHS = [
    *("/healthz", "/livez", "/readyz", "/metrics", "/v1/commands", "/sign-in", "/connect"),
    *("/", "/static/console.css", "/api/status", "/api/events", "/api/tail", "/api/spend.csv?by=customer"),
    *("/api/preview?scope=team=team-3", "/api/preview?scope=team=taem-{number}", "/api/preview?matchers=site=x"),
    *("/api/alerts?match=task_type=type-3", "/api/alerts?match=task_type=tpye-3"),
    *("/api/commands?match=command=halt", "/api/history?match=author=nobody"),
    # A limit that has not been requested before, so that no result is cached.
    *("/api/tasks?limit={number}", "/api/tasks?sort=age&match=team=team-3&limit={number}"),
    *(
        prefix + path
        for path in (
            *("/alerts", "/alerts/{alert}", "/budgets", "/commands", "/history", "/silences", "/spend?by=customer"),
            *("/tasks", "/task?id=task-1", "/tasks/task-1"),
        )
        for prefix in ("", "/api")
    ),
]
ROWS = [
    *(build_request_row(f"GET {path}") for path in READ_PATHS),
    Row("GET /tasks (refreshed under load)", prepare_task_list_refresh),
    Row("GET /v1/commands (a second of long polls)", prepare_long_polls),
    build_request_row("POST /v1/check", {"task_id": "task-1", "action": "open"}),
    build_request_row("POST /beta/litellm_basic_guardrail_api", {"litellm_trace_id": "task-1"}),
    build_request_row(
        "POST /internal/tasks",
        {"partitions": [0, 1, 2, 3], "query": {"kind": "list"}},
        authorization="Bearer {query_key}",
    ),
    build_request_row(
        "POST /sign-in", lambda _: b"token=operator-token", content_type="application/x-www-form-urlencoded"
    ),
    build_request_row("POST /sign-out"),
    build_request_row("POST /api/halt", {"scope": "team=t{number}", "reason": "test"}),
    build_request_row("POST /api/nudge", {"scope": "team=team-1", "message": "test {number}"}),
    build_request_row("POST /api/resume", {"scope": "root_id={spare_halt}"}),
    build_request_row(
        "POST /api/raise-limit",
        {"budget": "customer", "scope": "customer=c1", "limit_usd": "{number}000.5", "reason": "test"},
    ),
    build_request_row("POST /api/silence", {"matchers": "site=s{number}", "reason": "test"}),
    build_request_row("POST /api/expire-silence", {"id": "{spare_silence}"}),
    build_request_row("POST /api/resolve", {"fingerprint": "{spare_alert}", "reason": "test"}),
    *(build_command_row(f"{text} {option}") for text in OPERATOR_COMMANDS for option in ("--url {url}", "-c {config}")),
    build_command_row("tail --url {url}", until_output=True),
    build_command_row("tail -c {config}", until_output=True),
    build_command_row("status --alerts -c {config}"),
    build_command_row("task task-1 -c {config}"),
    build_command_row("spend --by plan -c {config}"),  # a label that is not stored, so the input is read
    build_command_row("nudge team=team-1 -m test{number} -c {config}"),
    build_command_row("resume root_id={spare_halt} -c {config}"),
    build_command_row("raise-limit customer {number}000.5 customer=c1 -r test -c {config}"),
    build_command_row("silence add site=s{number} -r test -c {config}"),
    build_command_row("silence list -c {config}"),
    build_command_row("silence expire {spare_silence} -c {config}"),
    build_command_row("resolve {spare_alert} -r test -c {config}"),
    build_command_row("exec -- true"),
    build_command_row("hook claude-code"),
    build_command_row("check {large_config}"),
    build_command_row("check --kafka -c {config}"),
    build_command_row("replay {events} -c {config}"),
    build_command_row("report {events} -c {config} --html {directory}/report.html"),
    build_command_row("backtest {events} -c {config} --against {config}"),
    build_command_row("drill --seeds {seed_count}"),
    build_command_row("--help", has_size=False),
    build_command_row("init --force {directory}/new.yaml", has_size=False),
    build_command_row("schema config", has_size=False),
    build_command_row("demo", has_size=False),
    Row("haltwire dev (until ready)", prepare_dev_start, has_size=False),
    Row("haltwire run (an idle second)", prepare_idle_second),
    Row("haltwire run (a restart, until ready)", prepare_restart),
    # Last, since they add tasks.
    build_request_row("POST /v1/metrics", Fleet.build_trace_body, content_type=PROTOBUF),
    build_request_row("POST /v1/events", Fleet.build_event_body),
    build_request_row("POST /v1/traces", Fleet.build_trace_body, content_type=PROTOBUF),
    build_request_row("POST /v1/logs", Fleet.build_log_body, content_type=PROTOBUF),
]


class Measurement(NamedTuple):
    wall_ms: float
    cpu_ms: float
    loop_ms: float


def measure_row(row: Row, fleet: Fleet) -> Measurement:
    runs: list[Measurement] = []
    deadline = time.monotonic() + ROW_DURATION_S
    while not runs or (len(runs) < MAX_RUNS and time.monotonic() < deadline):
        with row.prepare(fleet) as action:
            cpu_before, started_at = read_thread_cpu_ms(fleet.worker.process.pid), time.perf_counter()
            usage = action()
            wall_ms, pid = (time.perf_counter() - started_at) * 1e3, fleet.worker.process.pid
            cpu_ms = {thread: total - cpu_before.get(thread, 0) for thread, total in read_thread_cpu_ms(pid).items()}
        command_ms = (getattr(usage, "ru_utime", 0) + getattr(usage, "ru_stime", 0)) * 1e3
        runs.append(Measurement(wall_ms, command_ms + sum(cpu_ms.values()), cpu_ms[pid]))
    wall_times, cpu_times, loop_times = zip(*runs, strict=True)
    return Measurement(min(wall_times), min(cpu_times), max(loop_times))


def read_thread_cpu_ms(pid: int) -> dict[int, float]:
    """Return the CPU time of each thread by its id. The main thread's id is `pid`."""
    times = {}
    for path in Path("/proc").glob(f"{pid}/task/*/schedstat"):
        with suppress(OSError):  # the thread has exited
            times[int(path.parent.name)] = int(path.read_text().split()[0]) / 1e6
    return times


async def list_unmeasured() -> list[str]:
    """Return the commands and routes that have no row."""
    router = _create_app(Worker(Config()), is_loopback_listener=True).router
    commands, routes = set(COMMANDS), {route for route in router.routes() if route.method != "HEAD"}
    routes = {route for route in routes if not route.resource.canonical.startswith("/static/")}  # one row has them all
    for first, second, *_ in (row.name.split() for row in ROWS):
        if first == "haltwire":
            commands.discard(second)
        else:
            routes.discard((await router.resolve(make_mocked_request(first, second.replace("{alert}", "a")))).route)
    return [*commands, *(f"{route.method} {route.resource.canonical}" for route in routes)]


def format_times(times: list[float]) -> str:
    """The last column is the growth from the second largest size to the largest."""
    cells = "".join(f"{time_ms:>9,.1f}" if time_ms < 10 else f"{time_ms:>9,.0f}" for time_ms in times)
    return f"{cells}{times[-1] / times[-2]:>6.1f}×" if len(times) > 1 else cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", metavar="TEXT", help="run only the rows whose name contains one")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 10_000, 100_000])
    args = parser.parse_args()
    if unmeasured := asyncio.run(list_unmeasured()):
        print(f"No row measures {', '.join(sorted(unmeasured))}")
    rows = [row for row in ROWS if any(text in row.name for text in args.filters or [""])]
    results: dict[str, list[Measurement]] = {row.name: [] for row in rows}
    header = "".join(f"{size:>9,}" for size in args.sizes) + " growth"
    print(f"{'':<60}{'wall':>{len(header)}}{'CPU':>{len(header)}}\n{'':<60}{header}{header}     loop")
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as directory, create_test_cluster(Path(directory)) as kafka:
            fleet = Fleet(kafka, Path(directory), size)
            for row in rows:
                measurements = results[row.name]
                if row.has_size or not measurements:
                    measurements.append(measure_row(row, fleet))
                if size == args.sizes[-1]:
                    wall_times, cpu_times, loop_times = map(list, zip(*measurements, strict=True))
                    cells = "".join(f"{format_times(times):<{len(header)}}" for times in (wall_times, cpu_times))
                    print(f"{row.name[:59]:<60}{cells}{loop_times[-1]:>9,.0f}", flush=True)
            fleet.stop_worker()


if __name__ == "__main__":
    main()
