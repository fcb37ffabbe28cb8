"""An operator API client, and events that trigger alerts."""

import json

import httpx

from tests.support.programs import wait_until


def build_loop_events(task_id, target="#price", **fields):
    """Return the events of a task that repeats a failing `find` step, which triggers a loop alert."""
    common_fields = {"task_id": task_id, "task_type": "price", "url": "https://shop.example/kettle", **fields}
    find_step = {**common_fields, "action": "find", "target": target, "result": "no such element"}
    return [{**common_fields, "action": "open", "result": "Kettle, 1.7 l"}, *[find_step] * 8]


def build_spend_events(task_id, cost_usd, **labels):
    return [{"task_id": task_id, "task_type": "research", "action": "think", "cost_usd": cost_usd, "labels": labels}]


class OperatorApi:
    def __init__(self, url, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60)

    def get(self, path, **params):
        return self.http.get(f"/api/{path}", params=params).raise_for_status().json()

    def post(self, action, **fields):
        return self.http.post(f"/api/{action}", json=fields)

    def wait_for_alert(self, **labels):
        match = ",".join(f"{name}={json.dumps(value)}" for name, value in labels.items())
        return wait_until(lambda: self.get("alerts", match=match)["alerts"], description=f"an alert with {match}")[0]

    def list_active_commands(self, **scope):
        return [entry for entry in self.get("status")["commands"] if entry["command"]["scope"] == scope]
