"""An OpenAI SDK agent behind the real LiteLLM proxy, configured as in examples/litellm.yaml."""

import json
import os
import socket
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from tests.frameworks.scripted_model import build_isolated_environment, run_scripted_model
from tests.support.examples import EXAMPLES_DIRECTORY, run_dev_engine
from tests.support.programs import find_free_port, run_haltwire, wait_until

PROGRAMS_DIRECTORY = Path(__file__).parents[2] / ".venv-litellm" / "bin"
AGENT_TOKEN, OPERATOR_TOKEN, PROXY_KEY = "agent-token-of-this-test", "operator-token-of-this-test", "sk-" + "k7" * 16
CONFIG = {
    "server": {"agent_token": AGENT_TOKEN, "operator_token": OPERATOR_TOKEN},
    "detectors": {"loop": {"halt": True}},
    "budgets": [{"name": "task", "per": "task", "limit_usd": 1}],
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("litellm")


@pytest.fixture(scope="module")
def engine(directory):
    (directory / "haltwire.yaml").write_text(json.dumps(CONFIG))
    with run_dev_engine("--config", directory / "haltwire.yaml") as engine:
        yield engine


@pytest.fixture(scope="module")
def model():
    with run_scripted_model() as model:
        yield model


@pytest.fixture(scope="module")
def environment(directory, engine, model):
    """Start the proxy, and yield an environment in which the OpenAI SDK uses it."""
    config = yaml.safe_load((EXAMPLES_DIRECTORY / "litellm.yaml").read_text())
    parameters = {"model": "openai/gpt-5", "api_base": f"{model.url}/v1", "api_key": "unused"}
    config["model_list"] = [{"model_name": "gpt-5", "litellm_params": parameters}]
    (directory / "litellm.yaml").write_text(json.dumps(config))
    environment = build_isolated_environment(directory, model, os.defpath) | {
        "HALTWIRE_URL": engine.url,
        "HALTWIRE_AGENT_TOKEN": AGENT_TOKEN,
        "OTEL_EXPORTER_OTLP_ENDPOINT": engine.url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_EXPORTER_OTLP_HEADERS": f"x-api-key={AGENT_TOKEN}",
        "OTEL_BSP_SCHEDULE_DELAY": "200",
        "LITELLM_OTEL_V2": "true",
        "LITELLM_MASTER_KEY": PROXY_KEY,
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    }
    port = find_free_port()
    options = ["--config", "litellm.yaml", "--host", "127.0.0.1", "--port", str(port), "--telemetry", "False"]

    def is_ready():
        assert proxy.poll() is None
        with socket.socket() as probe:  # it listens only once it has started
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([PROGRAMS_DIRECTORY / "litellm", *options], cwd=directory, env=environment) as proxy:
        try:
            wait_until(is_ready, timeout=150, description="the LiteLLM proxy")
            yield environment | {"OPENAI_BASE_URL": f"http://127.0.0.1:{port}/v1", "OPENAI_API_KEY": PROXY_KEY}
        finally:
            proxy.kill()


def run_agent(environment, session_id, *, traces_tools):
    program = Path(__file__).with_name("openai_sdk_agent.py")
    command = [PROGRAMS_DIRECTORY / "python", program, session_id, str(traces_tools)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_looping_agent_has_its_model_call_refused(environment, model):
    model.reset_script()
    result = run_agent(environment, "looping", traces_tools=True)
    assert result.stderr.startswith("haltwire: halted by haltwire: Task looping") and "is looping" in result.stderr
    assert len(model.requests) < model.max_calls


def test_task_budget_stops_uninstrumented_agent_from_the_proxys_spans(environment, model, engine):
    model.reset_script()
    model.input_tokens = 200_000
    result = run_agent(environment, "expensive", traces_tools=False)
    assert result.stderr.startswith("haltwire: halted by haltwire: ") and len(model.requests) < model.max_calls
    assert [command["budget"] for command in engine.read_records("control", scope={"root_id": "expensive"})] == ["task"]


def test_drain_refuses_new_conversation_and_not_a_running_one(environment, model, engine):
    def post_completion(session_id, *roles):
        headers = {
            "Authorization": f"Bearer {PROXY_KEY}",
            "x-haltwire-task-id": session_id,
            "x-haltwire-labels": "team=shop",
        }
        body = {"model": "gpt-5", "messages": [{"role": role, "content": "word " * 60_000} for role in roles]}
        url = f"{environment['OPENAI_BASE_URL']}/chat/completions"
        return httpx.post(url, json=body, headers=headers, trust_env=False, timeout=60)

    assert post_completion("running", "user").status_code == 200
    operator_environment = os.environ | {"HALTWIRE_OPERATOR_TOKEN": OPERATOR_TOKEN, "HALTWIRE_URL": engine.url}
    result = run_haltwire("halt", "team=shop", "--drain", "--reason", "A deploy", env=operator_environment)
    assert result.returncode == 0, result.stderr
    refusal = post_completion("new", "user")
    assert refusal.status_code == 400 and "drained by" in refusal.json()["error"]["message"]
    assert post_completion("running", "user").status_code == 200
    assert post_completion("unknown", "user", "assistant", "user").status_code == 200
