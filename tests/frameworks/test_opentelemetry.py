import os
import subprocess
import sys
from pathlib import Path

from tests.support.examples import run_dev_engine
from tests.support.programs import wait_until


def test_looping_agent_with_standard_exporter_fires_loop_alert():
    with run_dev_engine() as engine:
        exporter_environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": engine.url, "OTEL_SERVICE_NAME": "pricer"}
        agent = Path(__file__).with_name("otel_agent.py")
        subprocess.run([sys.executable, agent], env={**os.environ, **exporter_environment}, check=True)
        (alert,) = wait_until(lambda: engine.read_records("agent.alerts", name="loop", status="firing"))
    assert alert["labels"]["task_type"] == "pricer"
    assert (alert["evidence"]["steps"][-1]["action"], "#price" in str(alert["evidence"])) == ("find", True)
