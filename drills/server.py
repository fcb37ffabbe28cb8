"""An HTTP API for drills, for agents in any language. It runs one episode at a time."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import AliasChoices, Field

from haltwire.client import Stopped
from haltwire.drills.episode import Episode
from haltwire.drills.protocol import Action, Model
from haltwire.drills.scenario import Scenario
from haltwire.drills.scoring import compute_scores
from haltwire.schemas.errors import HaltwireError

MAX_BODY_BYTES = 64 * 1024


class ResetRequest(Model):
    scenario: str | None = Field(None, validation_alias=AliasChoices("scenario", "scenario_id", "task_id"))
    seed: int = 0


class NoEpisodeError(HaltwireError):
    """The request requires an episode, and none is running."""


class DrillServer:
    """A request selects one of `scenarios` by id. It can never specify a file path."""

    def __init__(self, scenarios: Sequence[Scenario], start_episode: Callable[[Scenario, int], Episode]) -> None:
        self._scenarios = scenarios
        self._start_episode = start_episode
        self._episode: Episode | None = None

    def build_application(self) -> web.Application:
        app = web.Application(middlewares=[_guard_request], client_max_size=MAX_BODY_BYTES)
        app.router.add_post("/reset", self._handle_reset)
        app.router.add_post("/step", self._handle_step)
        app.router.add_get("/state", self._handle_state)
        app.router.add_get("/health", self._handle_health)
        return app

    def abort_episode(self) -> None:
        if self._episode:
            self._episode.abort_run()

    async def _handle_health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok", "scenarios": [scenario.id for scenario in self._scenarios]})

    async def _handle_reset(self, request: web.Request) -> web.Response:
        reset_request = ResetRequest.parse_value(await _read_json_object(request))
        name = reset_request.scenario
        scenario = next(
            (candidate for candidate in self._scenarios if name is None or candidate.matches_name(name)), None
        )
        if scenario is None:
            raise HaltwireError(f"scenario: expected one of {', '.join(candidate.id for candidate in self._scenarios)}")
        self.abort_episode()
        self._episode = self._start_episode(scenario, reset_request.seed)
        return await self._handle_state(request)

    async def _handle_step(self, request: web.Request) -> web.Response:
        body = await _read_json_object(request)
        action = Action.parse_value(body["action"] if body.keys() == {"action"} else body)
        if not self._episode or self._episode.is_done:
            raise NoEpisodeError("no episode is running; POST /reset first")
        self._episode.apply_action(action)
        return await self._handle_state(request)

    async def _handle_state(self, _: web.Request) -> web.Response:
        if not (episode := self._episode):
            raise NoEpisodeError("no episode yet; POST /reset first")
        simulator = episode.simulator
        scores = compute_scores(simulator) if episode.is_done else None
        error = episode.halt_reason or (simulator.history[-1].error if simulator.history else None)
        return web.json_response(
            {
                "observation": simulator.get_observation().model_dump(exclude_none=True),
                "reward": scores.final if scores else 0.0,
                "done": episode.is_done,
                "info": {"error": error, "ending": simulator.end_reason, "scores": scores and scores.model_dump()},
            }
        )


async def _read_json_object(request: web.Request) -> dict[str, Any]:
    try:
        body = json.loads((await request.read()).strip() or b"{}")
    except ValueError, RecursionError:
        body = None
    if not isinstance(body, dict):
        raise HaltwireError("expected a JSON object")
    return body


@web.middleware
async def _guard_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    # Reject cross-site requests: any web page can reach loopback, and with --send an episode can trigger a page.
    if "Origin" in request.headers:
        return web.json_response({"error": "requests with an Origin header are rejected"}, status=403)
    try:
        return await handler(request)
    except HaltwireError as error:
        return web.json_response(
            {"error": str(error)}, status=409 if isinstance(error, NoEpisodeError | Stopped) else 400
        )
