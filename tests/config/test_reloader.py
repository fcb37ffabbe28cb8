import asyncio
import os
import signal

import pytest

from haltwire.config import reloader
from haltwire.config.loader import load_yaml
from haltwire.schemas.config import Config
from haltwire.schemas.errors import ConfigError


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(reloader, "POLL_INTERVAL_S", 0.02)
    (tmp_path / "f.yaml").write_text("timezone: UTC")
    return tmp_path / "f.yaml"


async def wait_until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def create_reloader(path):
    return reloader.ConfigReloader(path, lambda: load_yaml(path, Config), reject_paris_and_rome)


def reject_paris_and_rome(config):
    if config.timezone == "Europe/Rome":
        raise RuntimeError("unexpected error")
    if config.timezone == "Europe/Paris":
        raise ConfigError("rejected by validate")


def test_reloader_applies_file_change_and_sighup_and_rejects_invalid_file(path, caplog):
    zones = []

    async def change_config():
        task = asyncio.create_task(create_reloader(path).reload_on_change(lambda config: zones.append(config.timezone)))
        os.kill(os.getpid(), signal.SIGHUP)
        await wait_until(lambda: zones)
        path.write_text("timezone: Nowhere")
        await wait_until(lambda: "f.yaml:1: timezone" in caplog.text)
        path.write_text("timezone: Europe/Paris")
        await wait_until(lambda: "rejected by validate" in caplog.text)
        path.write_text("timezone: Europe/Rome")
        await wait_until(lambda: "unexpected error" in caplog.text)
        path.write_text("")
        await wait_until(lambda: "missing or empty" in caplog.text)
        path.write_text("timezone: Asia/Tokyo")
        await wait_until(lambda: len(zones) > 1)
        task.cancel()

    asyncio.run(asyncio.wait_for(change_config(), 60))
    assert zones == ["UTC", "Asia/Tokyo"]
    assert caplog.text.count("the previous one remains active") == 4


def test_reloader_applies_change_made_before_it_runs(path):
    zones = []

    async def change_config_during_startup():
        config_reloader = create_reloader(path)
        path.write_text("timezone: Asia/Tokyo")
        task = asyncio.create_task(config_reloader.reload_on_change(lambda config: zones.append(config.timezone)))
        await wait_until(lambda: zones)
        task.cancel()

    asyncio.run(asyncio.wait_for(change_config_during_startup(), 60))
    assert zones == ["Asia/Tokyo"]
