"""Reloads the configuration on SIGHUP, or when its file changes."""

import asyncio
import logging
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from haltwire.schemas.config import Config
from haltwire.schemas.errors import ConfigError, HaltwireError

POLL_INTERVAL_S = 0.5

log = logging.getLogger(__name__)


class _FileVersion(NamedTuple):
    inode: int
    modified_ns: int
    size: int


class ConfigReloader:
    """Create it before the first `load`, so that a change or a SIGHUP during the worker's startup is applied."""

    def __init__(self, path: Path | None, load: Callable[[], Config], validate: Callable[[Config], None]) -> None:
        self._path, self._load, self._validate = path, load, validate
        self._loaded_version = _get_file_version(path)
        self._sighup_received = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._sighup_received.set)

    async def reload_on_change(self, apply: Callable[[Config], None]) -> None:
        """Run until cancelled. If `load` or `validate` raises, the previous configuration stays active.

        `load` and `validate` run in a thread, and `apply` on the event loop.
        """
        previous_version = self._loaded_version
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._sighup_received.wait(), POLL_INTERVAL_S)
            version = _get_file_version(self._path)
            # Require the same version at two consecutive polls, because a partially written file may be valid.
            if self._sighup_received.is_set() or (version != self._loaded_version and version == previous_version):
                self._sighup_received.clear()
                self._loaded_version = version
                await self._reload_config(apply)
            previous_version = version

    async def _reload_config(self, apply: Callable[[Config], None]) -> None:
        try:
            apply(await asyncio.to_thread(self._load_config))
        except Exception as error:  # nothing awaits this task, so an exception would silently end all reloading
            message = "The configuration was not reloaded, and the previous one remains active: %s"
            log.error(message, error, exc_info=not isinstance(error, HaltwireError))
        else:
            log.info("Reloaded %s", self._path or "the configuration")

    def _load_config(self) -> Config:
        # A missing or empty file would load as the defaults, with no budgets and no receivers.
        if self._path and not ((version := _get_file_version(self._path)) and version.size):
            raise ConfigError(f"{self._path} is missing or empty")
        config = self._load()
        self._validate(config)
        return config


def _get_file_version(path: Path | None) -> _FileVersion | None:
    """Follows symbolic links, which Kubernetes uses to replace a mounted file."""
    with suppress(OSError):
        if path:
            stat_result = path.stat()
            return _FileVersion(stat_result.st_ino, stat_result.st_mtime_ns, stat_result.st_size)
    return None
