"""Kept apart from the loader, so that `haltwire init` does not import pydantic."""

from pathlib import Path

DEFAULT_CONFIG_PATH = Path("haltwire.yaml")
