"""The real Claude Code and Codex, with the hooks in examples/, against a scripted model and a worker."""

import json
import os
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.frameworks.scripted_model import FINAL_TEXT, build_isolated_environment, run_scripted_model
from tests.support.examples import EXAMPLES_DIRECTORY, run_dev_engine
from tests.support.programs import HALTWIRE, find_free_port, require_program, wait_until

PROGRAMS_DIRECTORY = Path(__file__).parents[2] / ".venv-coding-agents" / "node_modules" / ".bin"
NUDGE = "This command has given the same output several times."
CONFIG = {
    "detectors": {"loop": {"halt": True}},
    "task_types": {"nudged": {"loop": {"nudge": NUDGE}}},
    "budgets": [{"name": "task", "per": "task", "limit_usd": 0.5}],
    "rules": [{"name": "no_touch", "matchers": ['action="Bash"', 'args.command=~"touch .*"'], "block": True}],
}
LOOPING_COMMAND = "echo call >> calls; seq 1000 1040"
PROGRESSING_COMMAND = "echo call >> calls; seq {call_index}000 {call_index}040"


class CodingAgent:
    def __init__(self, home, model, engine):
        self.home, self.model, self.engine, self.test_id = home, model, engine, uuid.uuid4().hex
        directories = [Path(HALTWIRE).parent, Path(require_program("node")).parent, os.defpath]
        self.environment = build_isolated_environment(home, model, os.pathsep.join(map(str, directories)))
        self.environment |= {"HALTWIRE_URL": engine.url, "HALTWIRE_LABELS": f"test={self.test_id}"}
        self.command = self.write_settings()

    def run_prompt(self, *prefix):
        result = subprocess.run(
            [*prefix, *self.command, "Fix the build."],
            cwd=self.home,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        print(result.stdout[-3000:], result.stderr[-3000:])
        return result

    def count_tool_runs(self):
        return len(path.read_text().splitlines()) if (path := self.home / "calls").exists() else 0

    def read_events(self, topic, **match):
        return self.engine.read_records(topic, labels={"test": self.test_id}, **match)

    def wait_for_end(self):
        return wait_until(lambda: self.read_events("tasks", type="end"), timeout=10)[0]

    def read_commands(self, task_id):
        return [command for command in self.engine.read_records("control") if task_id in command["scope"].values()]


class ClaudeCode(CodingAgent):
    def write_settings(self):
        self.environment |= {
            "ANTHROPIC_BASE_URL": self.model.url,
            "ANTHROPIC_API_KEY": "unused",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
        }
        settings = EXAMPLES_DIRECTORY / "claude-code-settings.json"
        options = ["--allowedTools", "Bash", "--settings", settings, "--model", "sonnet", "--output-format", "json"]
        return [PROGRAMS_DIRECTORY / "claude", *options, "-p"]

    def enable_telemetry(self):
        self.environment |= {
            "CLAUDE_CODE_ENABLE_TELEMETRY": "1",
            "OTEL_LOGS_EXPORTER": "otlp",
            "OTEL_LOG_TOOL_DETAILS": "1",
            "OTEL_LOGS_EXPORT_INTERVAL": "200",
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.engine.url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        }


class Codex(CodingAgent):
    def write_settings(self):
        (self.home / ".codex").mkdir()
        shutil.copy(EXAMPLES_DIRECTORY / "codex-hooks.json", self.home / ".codex" / "hooks.json")
        (self.home / ".codex" / "config.toml").write_text(f"""
            model = "gpt-5"
            model_provider = "scripted"
            model_providers.scripted = {{name = "scripted", base_url = "{self.model.url}/v1", wire_api = "responses"}}
            sandbox_mode = "danger-full-access"  # its sandbox needs namespaces, which a container may not have
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false
            features.plugins = false
            otel.metrics_exporter = "none"
        """)
        return [PROGRAMS_DIRECTORY / "codex", "exec", "--skip-git-repo-check", "--dangerously-bypass-hook-trust"]

    def enable_telemetry(self):
        exporter = f'{{otlp-http = {{endpoint = "{self.engine.url}/v1/logs", protocol = "binary"}}}}'
        self.command += ["-c", f"otel.exporter={exporter}"]
        self.environment["OTEL_BLRP_SCHEDULE_DELAY"] = "200"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    path = tmp_path_factory.mktemp("engine") / "haltwire.yaml"
    path.write_text(json.dumps(CONFIG))
    with run_dev_engine("--config", path) as engine:
        yield engine


@pytest.fixture
def model():
    with run_scripted_model() as model:
        model.command = LOOPING_COMMAND
        yield model


@pytest.fixture(params=[ClaudeCode, Codex])
def agent(request, tmp_path, model, engine):
    return request.param(tmp_path, model, engine)


def test_looping_claude_code_is_stopped(tmp_path, model, engine):
    agent = ClaudeCode(tmp_path, model, engine)
    assert json.loads(agent.run_prompt().stdout)["terminal_reason"] == "hook_stopped"
    end = agent.wait_for_end()
    assert end["outcome"] == "halted"
    assert ["loop" in command["reason"] for command in agent.read_commands(end["task_id"])] == [True]
    assert agent.count_tool_runs() == len(agent.read_events("steps", action="Bash")) < model.max_calls


def test_looping_codex_has_its_tools_refused(tmp_path, model, engine):
    agent, model.max_calls = Codex(tmp_path, model, engine), 25
    agent.run_prompt()
    refusal_count = model.requests[-1].count("haltwire: halted by haltwire")
    assert refusal_count > 0 and agent.count_tool_runs() == model.max_calls - refusal_count
    assert agent.wait_for_end()["outcome"] == "halted"


def test_looping_agent_under_exec_is_ended(agent, model):
    result = agent.run_prompt(HALTWIRE, "exec", "--kill-after", "2", "--")
    assert result.returncode == 75 and "loop" in result.stderr.splitlines()[-1]
    assert len(model.requests) < model.max_calls
    (start,), end = agent.read_events("tasks", type="start"), agent.wait_for_end()
    assert end["outcome"] == "halted"
    assert {step["task_id"] for step in agent.read_events("steps")} == {start["task_id"]}


def test_agent_that_takes_its_nudge_finishes_unhalted(agent, model):
    agent.environment["HALTWIRE_TASK_TYPE"], model.stop_text = "nudged", NUDGE
    assert FINAL_TEXT in agent.run_prompt().stdout and NUDGE in model.requests[-1]
    end = agent.wait_for_end()
    assert end["outcome"] == "success"
    assert [command["command"] for command in agent.read_commands(end["task_id"])] == ["nudge"]


def test_blocked_command_does_not_run_and_agent_continues(agent, model):
    model.command, model.stop_text = "touch blocked", "Blocked by the rule no_touch"
    assert FINAL_TEXT in agent.run_prompt().stdout
    assert len(model.requests) == 2 and not (agent.home / "blocked").exists()
    assert agent.wait_for_end()["outcome"] == "success"


@pytest.mark.parametrize("prefix", [(), (HALTWIRE, "exec", "--kill-after", "2", "--")], ids=["hook", "exec"])
def test_task_budget_stops_agent_from_opentelemetry_spend(agent, model, prefix):
    model.command, model.input_tokens, model.stop_text = PROGRESSING_COMMAND, 150_000, "haltwire: halted"
    agent.enable_telemetry()
    agent.run_prompt(*prefix)
    end = agent.wait_for_end()
    assert end["outcome"] == "halted" and agent.count_tool_runs() < model.max_calls
    assert [command["budget"] for command in agent.read_commands(end["task_id"])] == ["task"]


def test_agent_continues_without_a_worker(agent, model):
    agent.environment["HALTWIRE_URL"], model.max_calls = f"http://127.0.0.1:{find_free_port()}", 1
    assert FINAL_TEXT in agent.run_prompt().stdout
    assert agent.count_tool_runs() == 1
