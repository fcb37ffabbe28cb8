"""`haltwire init`: writes a commented starter configuration."""

import argparse
from importlib.resources import files
from pathlib import Path

from haltwire.config.paths import DEFAULT_CONFIG_PATH
from haltwire.schemas.errors import HaltwireError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help="default: haltwire.yaml")
    parser.add_argument("-c", "--config", type=Path, default=DEFAULT_CONFIG_PATH, help=argparse.SUPPRESS)
    parser.add_argument("--force", action="store_true", help="replace the file if it exists")


def run_command(args: argparse.Namespace) -> None:
    path: Path = args.file or args.config
    try:
        with path.open("wb" if args.force else "xb") as file:
            file.write(files("haltwire.config").joinpath("starter.yaml").read_bytes())
    except FileExistsError:
        raise HaltwireError(f"{path} already exists; use --force to overwrite it") from None
    except OSError as error:
        raise HaltwireError(f"{path}: {error.strerror}") from None
    config_option = "" if path == DEFAULT_CONFIG_PATH else f" --config {path}"
    print(
        f"Wrote {path}. Next: `haltwire check{config_option}` explains it, and `haltwire dev{config_option}` tries it."
    )
