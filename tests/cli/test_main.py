"""Argument parsing, lazy imports, and the configuration that a command starts with."""

import argparse
import socket
import subprocess
import sys

import pytest

from haltwire.cli.commands.dev import load_dev_config
from haltwire.cli.main import COMMANDS, main, parse_arguments
from haltwire.schemas.errors import ConfigError
from haltwire.server.lifecycle import get_console_url


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_output"),
    [
        ("stats", 2, "maybe you meant 'status'?"),
        ("help stats", 2, "maybe you meant 'status'?"),
        ("silence lst", 2, "maybe you meant 'list'?"),
        ("--config x.yaml status", 2, "expected a command before the option --config"),
        ("halt --drian", 2, "haltwire halt: error: unrecognized arguments: --drian"),
        ("silence list --every", 2, "unrecognized arguments: --every"),
        ("status --every", 2, "unrecognized arguments: --every"),
        ("raise-limit fleet", 2, "required: USD\n"),
        ("export --brokers=", 2, "--brokers: expected HOST:PORT"),
        ("help halt", 0, "--drain"),
    ],
)
def test_main_with_usage_error_or_help_exits_with_explanation(arguments, exit_code, expected_output, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(arguments.split())
    assert (exit_info.value.code, expected_output in "".join(capsys.readouterr())) == (exit_code, True)


@pytest.mark.parametrize("arguments", [[], ["help"], ["--help"]])
def test_help_lists_every_command(arguments, capsys):
    assert main(arguments) == 0
    assert set(COMMANDS) <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("arguments", ["silence add team=\udcff -r x", "status --alerts team=\udcff", "resume \udcff"])
def test_non_utf8_argument_is_rejected(arguments, capsys):
    assert main([*arguments.split(), "--url", "ftp://"]) == 1
    assert "not UTF-8" in capsys.readouterr().err


def test_parse_arguments_accepts_positionals_on_both_sides_of_an_option():
    assert parse_arguments("halt", ["team=shop", "--drain", "site=a"]).selectors == ["team=shop", "site=a"]
    assert parse_arguments("raise-limit", ["team", "100", "-r", "a launch", "team=growth"]).selectors == ["team=growth"]
    assert parse_arguments("replay", ["a.jsonl", "--json", "b.jsonl"]).files == ["a.jsonl", "b.jsonl"]


def test_check_accepts_config_path_as_positional(tmp_path, capsys):
    (tmp_path / "other.yaml").write_text("timezone: Asia/Tokyo")
    assert main(["check", str(tmp_path / "other.yaml")]) == 0
    assert "Asia/Tokyo" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("modules", "unused_libraries"),
    [
        (["cli.main", "cli.commands.init"], ["pydantic"]),
        (["cli.commands.halt", "cli.commands.status", "cli.commands.tasks"], ["confluent_kafka", "httpx"]),
        (["cli.commands.replay"], ["rich.progress"]),
        (["cli.commands.replay", "cli.commands.drill", "cli.commands.schema"], ["confluent_kafka", "httpx", "aiohttp"]),
        (
            [
                "operations.http_client",
                *(f"cli.commands.{name.replace('-', '_')}" for name in COMMANDS.keys() - {"run", "dev"}),
            ],
            ["faust", "aiohttp", "genai_prices"],
        ),
    ],
)
def test_command_modules_import_no_unused_library(modules, unused_libraries):
    imports = ", ".join(f"haltwire.{module}" for module in modules)
    program = f"import sys, {imports}; print([name for name in {unused_libraries} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"


def test_parse_arguments_imports_only_the_requested_command():
    program = (
        "import sys; from haltwire.cli.main import parse_arguments; parse_arguments('init', []);"
        "print([name for name in sys.modules if name.startswith('haltwire.cli.commands.')])"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "['haltwire.cli.commands.init']\n"


def load_config_text(tmp_path, text):
    (tmp_path / "haltwire.yaml").write_text(text)
    return load_dev_config(argparse.Namespace(config=tmp_path / "haltwire.yaml"), "embedded:1")


def test_dev_config_disables_only_destinations_with_unset_secrets(tmp_path, caplog):
    config = load_config_text(
        tmp_path,
        """
        kafka: {brokers: "${NO_BROKERS}", sasl: {username: me, password: "${NO_PASSWORD}"}}
        heartbeat: {url: "${NO_HEARTBEAT}"}
        receivers:
          - {name: both, slack: {url: "${file:no-such-file}"}, webhook: {url: "https://hook.example"}}
          - {name: header, webhook: {url: "https://hook.example", headers: {Authorization: "Bearer ${NO_KEY}"}}}
        """,
    )
    assert [[destination.kind for destination in receiver.destinations] for receiver in config.receivers] == [
        ["webhook"],
        [],
    ]
    assert config.heartbeat is None
    assert all(name in caplog.text for name in ("NO_HEARTBEAT", "no-such-file", "NO_KEY"))


@pytest.mark.parametrize("text", ['server: {operator_token: "${NO_SECRET}"}', 'mask: ["${NO_SECRET}"]'])
def test_dev_config_with_unset_token_or_mask_raises(tmp_path, text):
    with pytest.raises(ConfigError, match="needs NO_SECRET"):
        load_config_text(tmp_path, text)


def test_advertised_url_for_wildcard_address_uses_hostname():
    assert (
        get_console_url("http://0.0.0.0:4318")
        == get_console_url("http://[::]:4318")
        == f"http://{socket.gethostname()}:4318"
    )
    assert get_console_url("http://[::1]:4318") == "http://[::1]:4318"
