"""`haltwire check FILE` on a saved export."""

import gzip
import json

import pytest

from haltwire.cli.main import main
from tests.support.spans import make_agent_span, make_chat_span, make_scoped_export, make_span, make_tool_span


@pytest.fixture
def check_file(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.chdir(tmp_path)

    def check_file(content, *arguments, name="export"):
        (tmp_path / name).write_bytes(content)
        exit_code = main(["check", name, *arguments])
        return exit_code, " ".join("".join(capsys.readouterr()).split())

    return check_file


def encode_export(spans):
    return json.dumps(make_scoped_export("pydantic-ai", spans), indent=1).encode()


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_check_export_lists_how_each_span_was_read_and_its_gaps(check_file, compress):
    spans = [
        make_chat_span("chat", "run", 0, 1, (100_000, 0), {"gen_ai.request.model": "gpt-4o"}),
        *(make_tool_span(f"tool {n}", "run", 1, 2) for n in range(3)),
        make_span("GET https://user:hunter2@example.com/ [red]\x1b[2J", "run", 1, 2),
        make_agent_span("run", None, 0, 3),
    ]
    exit_code, output = check_file(compress(encode_export(spans)))
    assert (exit_code, "hunter2" in output, "\x1b" in output) == (0, False, False)
    for text in (
        "3 tool N Pydantic AI tool call no arguments",
        "1 chat Pydantic AI model call model, tokens",
        "[red]",
        "Tasks 1, with 4 steps Outcomes 1 success Spend $0.25",
        "include_content=True",
    ):
        assert text in output


def test_check_export_without_agent_spans_reports_it_and_exits_1(check_file):
    exit_code, output = check_file(encode_export([make_span("SELECT")]))
    assert (exit_code, "nothing would be monitored" in output) == (1, True)


def test_check_export_with_invalid_span_names_cause_and_exits_1(check_file):
    exit_code, output = check_file(encode_export([make_agent_span("run", None, 0, 1), make_span("x", trace="1")]))
    assert (exit_code, "1 invalid record export:1: traceId" in output) == (1, True)


def test_check_json_configuration_is_still_validated(check_file):
    exit_code, output = check_file(b'{"otlp": {"task_id": "app.job"}, "timezone": "UTC"}', name="haltwire.json")
    assert (exit_code, "haltwire.json is valid" in output) == (0, True)


def test_check_export_with_drop_content_shows_only_first_word_of_ignored_span(check_file, tmp_path):
    (tmp_path / "haltwire.yaml").write_text("drop_content: true")
    spans = [make_span("GET /users/PRIVATE", "run", 1, 2), make_agent_span("run", None, 0, 3)]
    _, output = check_file(encode_export(spans), "--config", "haltwire.yaml")
    assert ("GET" in output, "PRIVATE" in output) == (True, False)
