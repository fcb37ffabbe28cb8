"""The `haltwire-client` wheel, installed alone outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.examples import EXAMPLES_DIRECTORY, run_dev_engine

ROOT = Path(__file__).parents[2]
PROJECT_DIRECTORY = ROOT / "packages" / "haltwire-client"
MAX_PACKAGES = 15


def run_program(*command, directory, environment=None):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("HALTWIRE_")}
    return subprocess.run(command, cwd=directory, env=variables | (environment or {}), capture_output=True, text=True)


def run_pip(*arguments, directory):
    result = run_program(sys.executable, "-m", "pip", *arguments, directory=directory)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with the wheel installed in `venv`, from wheels only."""
    directory = tmp_path_factory.mktemp("client")
    # The copy keeps stale build output of the checkout out of the wheel.
    shutil.copytree(PROJECT_DIRECTORY, directory / "source", ignore=shutil.ignore_patterns("build", "*.egg-info"))
    run_pip("wheel", "--no-deps", "./source", directory=directory)
    (wheel,) = directory.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory / "venv"], check=True)
    run_pip("--python", "venv", "install", "--only-binary", ":all:", wheel, directory=directory)
    return directory


@pytest.fixture(scope="module")
def engine():
    with run_dev_engine("--config", EXAMPLES_DIRECTORY / "haltwire.yaml") as engine:
        yield engine


def test_version_equals_the_engines():
    projects = [tomllib.loads((path / "pyproject.toml").read_text())["project"] for path in (ROOT, PROJECT_DIRECTORY)]
    assert projects[0]["version"] == projects[1]["version"]


def test_install_is_within_the_package_limit(directory):
    packages = json.loads(run_pip("--python", "venv", "list", "--format", "json", directory=directory))
    assert 1 < len(packages) <= MAX_PACKAGES, packages


def test_example_is_halted(directory, engine):
    example = shutil.copy(EXAMPLES_DIRECTORY / "plain_agent.py", directory)
    result = run_program("venv/bin/python", example, directory=directory, environment={"HALTWIRE_URL": engine.url})
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines()[-1].startswith("halted by haltwire: ")


@pytest.mark.parametrize(
    ("expression", "extra"),
    [("Client('127.0.0.1:1')", "kafka"), ("Client(Memory()).task('price', max_usd=1)", "prices")],
)
def test_feature_without_its_extra_names_the_extra(directory, expression, extra):
    result = run_program("venv/bin/python", "-c", f"from haltwire.client import *; {expression}", directory=directory)
    assert result.returncode == 1 and f"haltwire-client[{extra}]" in result.stderr.splitlines()[-1]


def test_hook_reports_a_step_of_the_task_that_exec_runs(directory, engine):
    hook_input = json.dumps({"hook_event_name": "PostToolUse", "session_id": "s", "tool_name": "Read"})
    script = 'echo "$0" | venv/bin/python -m haltwire hook codex; exit 3'
    command = ["venv/bin/haltwire", "exec", "--id", "job", "--", "sh", "-c", script, hook_input]
    result = run_program(*command, directory=directory, environment={"HALTWIRE_URL": engine.url})
    assert (result.returncode, result.stdout, result.stderr) == (3, "{}\n", "")
    assert [step["action"] for step in engine.read_records("steps", task_id="job")] == ["Read"]


def test_engine_command_names_the_full_distribution(directory):
    result = run_program("venv/bin/haltwire", "status", directory=directory)
    assert result.returncode == 2 and "`haltwire` distribution" in result.stderr
