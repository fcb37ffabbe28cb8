"""`POST /v1/events`: one event, JSON Lines or a JSON array."""

from aiohttp import web

from haltwire.ingest.encoder import MAX_DEAD_LETTERS, ProducerRecord, RecordEncoder, create_request_id
from haltwire.ingest.json_records import collect_records, split_body
from haltwire.schemas.errors import InvalidEventError
from haltwire.schemas.event_parser import parse_event
from haltwire.server.auth import allow_agents
from haltwire.server.ingest_service import INGEST_SERVICE, EncodedBody, Rejection


def add_routes(app: web.Application) -> None:
    app.router.add_post("/v1/events", _post_events)


@allow_agents
async def _post_events(request: web.Request) -> web.Response:
    accepted_count, rejections = await request.app[INGEST_SERVICE].ingest_request(request, encode_event_body)
    status = 400 if rejections and not accepted_count else 200
    return web.json_response({"accepted": accepted_count, "rejected": rejections}, status=status)


def encode_event_body(body: bytes, encoder: RecordEncoder) -> EncodedBody:
    source = create_request_id("http")
    records: list[ProducerRecord] = []
    rejections: list[Rejection] = []
    raw_events = collect_records(split_body(body), "events")
    for index, raw_event in enumerate(raw_events):
        try:
            records.append(encoder.encode_event(parse_event(raw_event), raw_event))
        except InvalidEventError as error:
            rejections.append({"index": index, "reason": str(error)})
            if len(rejections) <= MAX_DEAD_LETTERS:
                records.append(encoder.encode_dead_letter(raw_event, str(error), f"{source}:{index}"))
    return records, len(raw_events) - len(rejections), rejections
