"""Command-line options shared by several commands."""

import argparse
import os
import time
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, SecretStr

from haltwire.config.loader import load_yaml
from haltwire.config.paths import DEFAULT_CONFIG_PATH
from haltwire.schemas.config import Config
from haltwire.schemas.time_options import parse_range_time


def add_config_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-c",
        "--config",
        type=Path,
        metavar="FILE",
        help=f"default: $HALTWIRE_CONFIG, or {DEFAULT_CONFIG_PATH} if it exists",
    )


def add_brokers_option(parser: argparse.ArgumentParser) -> None:
    help_text = "default: $HALTWIRE_BROKERS, or kafka.brokers"
    parser.add_argument("--brokers", type=_validate_brokers, metavar="HOST:PORT", help=help_text)


def _validate_brokers(text: str) -> str:
    """Reject a blank `text`, so that an unset shell variable does not select the default cluster."""
    if not text.strip():
        raise argparse.ArgumentTypeError("expected HOST:PORT, got an empty value")
    return text


def add_listen_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--listen", metavar="HOST:PORT", help="address of the console, ingest, health and metrics")


def get_config_path(args: argparse.Namespace) -> Path | None:
    explicit_path = args.config or os.environ.get("HALTWIRE_CONFIG")
    return Path(explicit_path) if explicit_path else DEFAULT_CONFIG_PATH if DEFAULT_CONFIG_PATH.exists() else None


def load_config(args: argparse.Namespace, *, unset: list[str] | None = None) -> Config:
    """Load the configuration and apply `--brokers`.

    If `unset` is a list, the names of unset variables are appended to it and raise no error. A command that needs no
    secrets passes `unset=[]`.
    """
    path = get_config_path(args)
    config = load_yaml(path, Config, unset=unset) if path else Config()
    brokers = getattr(args, "brokers", None) or os.environ.get("HALTWIRE_BROKERS")
    return override_brokers(config, brokers) if brokers else config


def find_unset_variables(section: BaseModel, unset: list[str]) -> list[str]:
    """Return the names in `unset`, as collected by `load_config`, that `section` references."""
    text = "\n".join(_iterate_strings(section.model_dump()))
    return [name for name in dict.fromkeys(unset) if f"${{{name}}}" in text]


def _iterate_strings(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)
    else:
        yield value.get_secret_value() if isinstance(value, SecretStr) else str(value)


def override_brokers(config: Config, brokers: str) -> Config:
    return config.model_copy(update={"kafka": config.kafka.model_copy(update={"brokers": brokers})})


def parse_time_option(option: str, text: str, config: Config) -> float:
    return parse_range_time(option, text, config.zone, time.time())
