"""Static checks of the image, Compose file, Helm chart and workflow, which need no container engine."""

import json
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from haltwire.config.loader import load_yaml
from haltwire.schemas.config import Config
from haltwire.streams.runtime.serialization import CHECKPOINT_VERSION, ENVELOPE_VERSION
from tests.support.programs import require_program, run_haltwire

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FULL_VALUES = {
    "config": yaml.safe_load((ROOT / "config/starter.yaml").read_text())
    | {
        "kafka": {
            "brokers": ["a.example:9096", "b.example:9096"],
            "tls": {"ca_file": "/etc/haltwire-secrets/kafka-ca/ca.crt"},
            "sasl": {"mechanism": "SCRAM-SHA-512", "username": "haltwire", "password": "${KAFKA_PASSWORD}"},
        },
        "detectors": {"timeout": False},
        "conduct": [{"name": "long", "at_most": 5_000_000}],
    },
    "secrets": {"files": ["kafka-ca"]},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "prometheusRule": {"enabled": True, "labels": {"release": "prometheus"}},
    "autoscaling": {"enabled": True, "prometheusUrl": "http://prometheus:9090", "lagPerWorker": 2_000_000},
    "podLabels": {"team": "agents"},
    "podAnnotations": {"note": "a: b"},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
}


def run_program(program, *arguments, stdin=None, expect_success=True):
    command = [require_program(program), *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, input=stdin, capture_output=True, text=True, timeout=120)
    assert (result.returncode == 0) == expect_success, result.stdout + result.stderr
    return result.stdout if expect_success else result.stderr


def run_helm_template(values, **options):
    return run_program(
        "helm", "template", "prod", "helm", "-n", "agents", "-f", "-", stdin=json.dumps(values), **options
    )


def render_manifests(values):
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(run_helm_template(values))}


def test_docker_context_contains_only_packages_and_metadata():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    directories = set(PROJECT["tool"]["setuptools"]["package-dir"].values())
    assert "*" in lines
    assert {line[1:] for line in lines if line[0] == "!"} == directories | {
        "pyproject.toml",
        "constraints.txt",
        "README.md",
    }


def test_compose_pins_its_images_and_publishes_only_on_loopback():
    arguments = ["-f", "docker-compose.yml", "--profile", "*", "config", "--no-env-resolution", "--format", "json"]
    services = json.loads(run_program("docker-compose", *arguments))["services"]
    assert {name for name, service in services.items() if "profiles" not in service} == {"kafka", "haltwire"}
    assert len(services) == 5
    for service in services.values():
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert all(Path(v["source"]).exists() for v in service.get("volumes", []) if v["type"] == "bind")
    [scrape_config] = yaml.safe_load((ROOT / "monitoring/prometheus.yml").read_text())["scrape_configs"]
    assert scrape_config["authorization"]["credentials_file"] == services["prometheus"]["secrets"][0]["target"]
    assert load_yaml(ROOT / "compose/haltwire.yaml", Config).budgets


def test_workflow_is_valid_and_tests_minimum_python_version():
    (path,) = (ROOT / ".github/workflows").iterdir()
    run_program("actionlint", path)
    oldest = yaml.safe_load(path.read_text())["jobs"]["tests"]["strategy"]["matrix"]["python"][0]
    assert PROJECT["project"]["requires-python"] == f">={oldest}"


def test_workflow_runs_every_make_target_of_the_ci_script():
    def find_targets(text):
        return set(re.findall(r"^[ -]*(?:run: )?make ([\w-]+)", text, re.MULTILINE))

    workflow = (ROOT / ".github/workflows/test.yml").read_text()
    matrix_targets = yaml.safe_load(workflow)["jobs"]["installs"]["strategy"]["matrix"]["target"]
    assert find_targets((ROOT / ".ci/run").read_text()) == find_targets(workflow) | set(matrix_targets)


@pytest.mark.parametrize("values", [{}, FULL_VALUES], ids=["defaults", "everything"])
def test_chart_passes_lint_and_renders_valid_config(values, tmp_path):
    run_program("helm", "lint", "--strict", "helm", "-f", "-", stdin=json.dumps(values))
    path = tmp_path / "haltwire.yaml"
    path.write_text(render_manifests(values)["ConfigMap"]["data"]["haltwire.yaml"])
    result = run_haltwire("check", "--config", path)
    assert result.returncode == 0, result.stderr
    assert ("SASL_SSL" in result.stdout and "all on but timeout" in result.stdout) == bool(values)


def test_chart_worker_has_restricted_security_context_and_valid_arguments():
    manifests = render_manifests({})
    assert set(manifests) == {"ConfigMap", "Service", "Deployment", "PodDisruptionBudget"}
    pod = manifests["Deployment"]["spec"]["template"]["spec"]
    (worker,) = pod["containers"]
    assert worker["image"].endswith(f":{PROJECT['project']['version']}")
    assert f"USER {pod['securityContext']['runAsUser']}:" in (ROOT / "Dockerfile").read_text()
    assert worker["securityContext"]["readOnlyRootFilesystem"]
    assert "/missing.yaml: No such file" in run_haltwire(*worker["args"], "--config=/missing.yaml").stderr


def test_chart_recreates_pods_of_an_unknown_format_unless_strategy_is_set():
    deployment = render_manifests({})["Deployment"]
    assert deployment["metadata"]["annotations"]["haltwire/format"] == str(max(CHECKPOINT_VERSION, ENVELOPE_VERSION))
    assert deployment["spec"]["strategy"] == {"type": "Recreate"}
    strategy = render_manifests({"strategy": "RollingUpdate"})["Deployment"]["spec"]["strategy"]
    assert strategy == {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}


def test_chart_probes_of_a_started_worker_do_not_depend_on_kafka():
    (worker,) = render_manifests({})["Deployment"]["spec"]["template"]["spec"]["containers"]
    paths = {name: worker[f"{name}Probe"]["httpGet"]["path"] for name in ("startup", "readiness", "liveness")}
    assert paths == {"startup": "/readyz", "readiness": "/livez", "liveness": "/livez"}


def test_optional_chart_resources_select_their_release(tmp_path):
    manifests = render_manifests(FULL_VALUES)
    service, deployment = manifests["Service"], manifests["Deployment"]["spec"]
    assert (
        manifests["ServiceMonitor"]["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    )
    assert service["spec"]["selector"].items() < deployment["template"]["metadata"]["labels"].items()
    assert manifests["PrometheusRule"]["metadata"]["labels"]["release"] == "prometheus"
    [endpoint] = manifests["ServiceMonitor"]["spec"]["endpoints"]
    assert endpoint["authorization"]["credentials"] == {"name": "haltwire", "key": "HALTWIRE_METRICS_TOKEN"}
    assert "replicas" not in deployment
    trigger = manifests["ScaledObject"]["spec"]["triggers"][0]["metadata"]
    assert trigger["threshold"] == "2000000"
    rules = manifests["PrometheusRule"]["spec"]
    rules["groups"][0]["rules"].append({"record": "lag", "expr": trigger["query"]})
    for rule in rules["groups"][0]["rules"]:
        selectors = re.findall(r"\{(.*?)\}", rule["expr"])
        assert selectors
        assert all('job="prod-haltwire", namespace="agents"' in selector for selector in selectors)
    (tmp_path / "rules.yml").write_text(json.dumps(rules))
    run_program("promtool", "check", "rules", tmp_path / "rules.yml")


def test_pod_template_changes_only_for_non_reloadable_config():
    def render_pod_template(config):
        return render_manifests({"config": config})["Deployment"]["spec"]["template"]

    assert (
        render_pod_template({})
        == render_pod_template({"timezone": "Asia/Tokyo"})
        != render_pod_template({"kafka": {"group": "other"}})
    )


@pytest.mark.parametrize(
    ("values", "expected_key"),
    [
        ({"replicaCount": 3}, "replicaCount"),
        ({"logs": {"format": "xml"}}, "format"),
        ({"autoscaling": {"enabled": True}}, "serviceMonitor.enabled"),
        ({"autoscaling": {"enabled": True}, "serviceMonitor": {"enabled": True}}, "autoscaling.prometheusUrl"),
    ],
)
def test_chart_with_invalid_values_names_key(values, expected_key):
    assert expected_key in run_helm_template(values, expect_success=False)


def test_prometheus_rules_pass_promtool_tests():
    run_program("promtool", "check", "config", "--syntax-only", "monitoring/prometheus.yml")
    run_program("promtool", "test", "rules", "monitoring/rules.test.yml")
    assert (ROOT / "monitoring/rules.yml").samefile(ROOT / "helm/files/rules.yml")
