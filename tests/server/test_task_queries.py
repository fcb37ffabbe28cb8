"""Task queries between servers whose workers are fakes."""

import time

import pytest

from haltwire.detection.task import Task
from haltwire.schemas.config import Config
from haltwire.schemas.errors import HaltwireError
from haltwire.server.advertised_url import get_peer_url
from haltwire.state.table import Table
from haltwire.status.task_index import TaskIndex
from tests.support.programs import find_free_port
from tests.support.status import apply_record, build_progress

TOKEN_HEADERS = {"Authorization": "Bearer o-token"}


def add_task(http, partition, task_id):
    table, now = Table(Task), time.time()
    table.put(task_id, Task(task_id, task_id, now, active_at=now, step_count=1, recent_steps=[now, "open", "a target"]))
    http.worker.task_indexes[partition] = TaskIndex(table)


def test_task_list_names_each_partition_without_response(start_server):
    first, second = (start_server({"server": {"operator_token": "o-token"}}) for _ in range(2))
    add_task(first, 0, "local")
    add_task(second, 1, "remote")
    url, closed_url = str(second.base_url), f"http://127.0.0.1:{find_free_port()}"
    peers = {1: (url, "the-query-key"), 2: (url, "the-query-key"), 3: (url, "stale"), 4: (closed_url, "key")}
    for partition, (peer_url, query_key) in peers.items():
        fields = {"url": peer_url, "query_key": query_key, "partition_count": 6}
        apply_record(first.worker.status_store, build_progress(partition, time.time()).model_copy(update=fields))
    first.headers = TOKEN_HEADERS

    task_list = first.get("/api/tasks").json()
    assert [task["task_id"] for task in task_list["tasks"]] == ["local", "remote"]
    assert {tuple(item["partitions"]): item["reason"].split(";")[0] for item in task_list["missing"]} == {
        (2,): "a rebalance is running",
        (3,): f"{url} is another worker's address",
        (4,): f"cannot connect to the worker at {closed_url}",
        (5,): "no worker is serving",
    }
    assert "Tasks of partition 5 are missing" in first.get("/tasks").text
    assert [first.get(f"/api/tasks/{task_id}").status_code for task_id in ("remote", "unknown")] == [200, 503]
    preview = first.get("/api/preview", params={"scope": "team=a"}).json()
    assert (preview["is_complete"], preview["message"].startswith("It is unknown")) == (False, True)
    assert "the-query-key" not in first.get("/api/status").text


def test_peer_endpoint_requires_query_key_which_opens_nothing_else(start_server):
    http, key_headers = (
        start_server({"server": {"operator_token": "o-token"}}),
        {"Authorization": "Bearer the-query-key"},
    )
    body = {"partitions": [0], "query": {"kind": "list"}}
    responses = [http.post("/internal/tasks", json=body, headers=item) for item in ({}, TOKEN_HEADERS, key_headers)]
    assert [response.status_code for response in responses] == [401, 401, 200]
    assert http.get("/api/status", headers=key_headers).status_code == 401


@pytest.mark.parametrize(("drop_content", "expected_target"), [(False, "a target"), (True, None)])
def test_task_steps_have_no_target_with_drop_content(start_server, drop_content, expected_target):
    add_task(http := start_server({"drop_content": drop_content}), 0, "t1")
    assert http.get("/api/tasks/t1").json()["task"]["recent_steps"][0]["target"] == expected_target


def test_peer_url_replaces_wildcard_host_unless_configured(monkeypatch, kafka):
    config = Config(kafka=kafka.settings)
    assert get_peer_url(config, "http://127.0.0.2:1") == "http://127.0.0.2:1"
    if kafka.settings.brokers.startswith("127.0.0.1:"):
        assert get_peer_url(config, "http://0.0.0.0:4318") == "http://127.0.0.1:4318"
    monkeypatch.setenv("HALTWIRE_ADVERTISED_URL", "http://worker-1:4318/")
    assert get_peer_url(config, "http://0.0.0.0:4318") == "http://worker-1:4318"
    monkeypatch.setenv("HALTWIRE_ADVERTISED_URL", "worker-1")
    with pytest.raises(HaltwireError, match="HALTWIRE_ADVERTISED_URL: expected an HTTP URL"):
        get_peer_url(config, "http://0.0.0.0:4318")
