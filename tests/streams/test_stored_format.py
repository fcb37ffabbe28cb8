"""Every name, value and hash input of format 1 is preserved.

stored/format-1-complete.json was written by 5b75fa7, and must never be recorded again. That release processed the
fixture's `phases` and wrote the checkpoints, envelopes and records in it. Every table has rows, and every field that
can differ from its default does so in some row: a field that is renamed without an alias loads as its default.
`continuation` holds further events, and what the release wrote for them after a restart.
"""

import base64
import json
import re
from collections import defaultdict
from compression import zstd
from pathlib import Path

import msgspec
import pytest
from pydantic import TypeAdapter

from haltwire.alerting.dispatcher import Dispatcher
from haltwire.alerting.internal_alerts import FLEET_SILENT_FINGERPRINT, list_destination_fingerprints
from haltwire.common.digests import hash_step
from haltwire.common.kafka import compute_partition
from haltwire.schemas.config import Config
from haltwire.schemas.delivery_requests import DeliveryRequest, ResolveAlert
from haltwire.schemas.event_parser import parse_event
from haltwire.schemas.records import Alert, Command, DeadLetter, derive_id
from haltwire.schemas.status_records import StatusRecord
from haltwire.streams.kafka.topics import TopicCatalog
from haltwire.streams.runtime.checkpoints import CheckpointLog
from haltwire.streams.runtime.envelopes import (
    DeliveryInput,
    OperatorMessage,
    SequencedMessage,
    decode_repartitioned_event,
    encode_msgpack,
    parse_envelope,
)
from haltwire.streams.runtime.input_partition import Fetch
from haltwire.streams.runtime.serialization import encode_json, get_json_decoder
from haltwire.streams.stages.delivery import DeliveryStage
from haltwire.streams.stages.fleet import FleetStage
from haltwire.streams.stages.task import TaskStage
from tests.support.stages import InMemoryStages

FIXTURE = json.loads((Path(__file__).with_name("stored") / "format-1-complete.json").read_text())
CONFIG = Config.model_validate(FIXTURE["config"])
PARTITION_COUNT = FIXTURE["partition_count"]
CHECKPOINT_TIME = FIXTURE["checkpoint_time"]
STAGE_TYPES = {"task": TaskStage, "fleet": FleetStage, "delivery": DeliveryStage}
STAGE_PARTITIONS = [("task", 0), ("task", 1), ("fleet", 0), ("fleet", 1), ("delivery", 0)]
DETECTOR_STATE_INDEX = 15
# Values that depend on a detector's tuning may change between releases, so they are not compared.
# Spend keys have gained the model and inherited labels, so `test_recorded_spend_*` compares what they add up to.
SPEND_TABLES = {"ledger", "spend"}
UNCOMPARED_TABLES = {*SPEND_TABLES, "accounts", "facts", "raises", "failure_rate"}
COMPARED_TASKS = {"parent", "child", "costly", "two-days", "disproved", "disobedient", "silent", "empty-0", "reader"}


def find_differences(recorded, actual, path=""):
    """Yield each path at which `actual` lacks or changes a recorded value. It may add keys, and append to lists."""
    if isinstance(recorded, list) and isinstance(actual, list):
        recorded, actual = dict(enumerate(recorded)), dict(enumerate(actual))
    if isinstance(recorded, dict) and isinstance(actual, dict):
        for key, value in recorded.items():
            if key in actual:
                yield from find_differences(value, actual[key], f"{path}/{key}")
            else:
                yield f"{path}/{key} is missing"
    elif recorded != actual:
        yield f"{path} is {actual!r}, expected {recorded!r}"


def assert_preserved(recorded, actual):
    differences = list(find_differences(recorded, actual))
    assert not differences, "\n".join(differences[:20])


def load_chunks(stage_name):
    return {key: base64.b64decode(chunk) for key, chunk in FIXTURE["checkpoints"][stage_name].items()}


def parse_checkpoints(chunks, partition):
    """The input offsets and rows in one owner's single-chunk checkpoints, read without the code under test."""
    tables = defaultdict(dict)
    keys = [key for key in chunks if key.startswith(f"{partition}/")]
    for key in sorted(keys, key=lambda key: int(key.split("/")[2])):
        checkpoint = json.loads(zstd.decompress(chunks[key]))
        for name, rows in checkpoint["rows"].items():
            tables[name] |= rows
        for name, row_keys in checkpoint["removed"].items():
            tables[name] = {key: row for key, row in tables[name].items() if key not in row_keys}
    return {"positions": checkpoint["positions"], "tables": {name: rows for name, rows in tables.items() if rows}}


def get_recorded_tables(stage_name, partition):
    return parse_checkpoints(load_chunks(stage_name), partition)["tables"]


def create_stages(now):
    return InMemoryStages(FIXTURE["config"], now, partition_count=PARTITION_COUNT)


def add_commands(stages, commands):
    for command in commands:
        stages.status_store.commands.add_command(Command.model_validate(command))


def select_partition(event):
    return compute_partition(event.get("root_id") or event.get("task_id", ""), PARTITION_COUNT)


def select_wrong_partition(event):
    return (select_partition(event) + 1) % PARTITION_COUNT


def restore_dispatcher():
    dispatcher = Dispatcher(CONFIG)
    chunks = load_chunks("delivery")
    CheckpointLog(0, chunks, 1).restore_tables(chunks, dispatcher.tables)
    dispatcher.rebuild_indexes()
    return dispatcher


def find_alert(name):
    return next(alert for alert in FIXTURE["alerts"] if alert["name"] == name)


@pytest.fixture(scope="module")
def rerun_stages():
    """The task and fleet stages of this checkout, after the input that the release was given."""
    stages = create_stages(FIXTURE["start_time"])
    for phase in FIXTURE["phases"]:
        add_commands(stages, phase["commands"])
        partitioner = select_wrong_partition if phase.get("wrong_partition") else select_partition
        stages.produce_events(phase["events"], partitioner, phase.get("backdated", False))
        stages.run_rounds(phase["seconds"])
    return stages


@pytest.mark.parametrize(("stage_name", "partition"), STAGE_PARTITIONS)
def test_checkpoint_restored_and_rewritten_preserves_every_table_key_and_value(stage_name, partition):
    chunks, stages = load_chunks(stage_name), create_stages(CHECKPOINT_TIME)
    stages.restart_stage(stage_key := (STAGE_TYPES[stage_name], partition))
    tables, recorded = stages.stages[stage_key].tables, parse_checkpoints(chunks, partition)
    assert recorded["tables"].keys() <= tables.keys()

    checkpoint_log = CheckpointLog(partition, chunks, 1)
    offsets = checkpoint_log.restore_tables(chunks, tables)
    checkpoint = checkpoint_log.begin_checkpoint(tables)
    checkpoint.finish_snapshot(tables, offsets)
    rewritten = parse_checkpoints(checkpoint.build_chunks(), partition)
    assert_preserved(recorded, rewritten)
    for name in recorded["tables"].keys() - {"facts"}:
        assert rewritten["tables"][name].keys() == recorded["tables"][name].keys(), "a removed row was restored"


@pytest.mark.parametrize(
    ("topic", "reencode_item", "parse_item"),
    [
        ("forwarded", lambda item: encode_msgpack(decode_repartitioned_event(item)), msgspec.msgpack.decode),
        ("fleet", lambda item: encode_json(get_json_decoder(SequencedMessage).decode(item)), json.loads),
        ("delivery", lambda item: encode_json(get_json_decoder(DeliveryInput).decode(item)), json.loads),
    ],
    ids=["forwarded", "fleet", "delivery"],
)
def test_envelope_decoded_and_encoded_preserves_every_tag_key_and_value(topic, reencode_item, parse_item):
    for value in map(base64.b64decode, FIXTURE["envelopes"][topic]):
        recorded = msgspec.msgpack.decode(value)
        assert_preserved(recorded, msgspec.msgpack.decode(encode_msgpack(parse_envelope(value))))
        for item in recorded["items"]:
            assert_preserved(parse_item(item), parse_item(reencode_item(item)))


def test_operator_request_decoded_and_encoded_preserves_every_key_and_value():
    envelopes = [parse_envelope(base64.b64decode(value)) for value in FIXTURE["envelopes"]["delivery"]]
    messages = [get_json_decoder(DeliveryInput).decode(item) for envelope in envelopes for item in envelope.items]
    requests = [json.loads(bytes(message.request)) for message in messages if isinstance(message, OperatorMessage)]
    assert {request["kind"] for request in requests} == {"silence", "expire_silence", "resolve_alert"}
    for request in requests:
        assert_preserved(request, json.loads(TypeAdapter(DeliveryRequest).validate_python(request).model_dump_json()))


def test_status_record_decoded_and_encoded_preserves_its_topic_key_and_every_value():
    model_types = {model_type.key_prefix: model_type for model_type in StatusRecord.__subclasses__()}
    actual = {}
    for key, value in FIXTURE["status_records"].items():
        record = model_types[key.partition("/")[0]].model_validate_json(json.dumps(value))
        actual[f"{record.key_prefix}/{record.key}"] = json.loads(record.model_dump_json())
    assert_preserved(FIXTURE["status_records"], actual)


@pytest.mark.parametrize(
    ("topic", "model_type"), [("alerts", Alert), ("commands", Command), ("dead_letters", DeadLetter)]
)
def test_output_record_decoded_and_encoded_preserves_every_key_and_value(topic, model_type):
    for value in FIXTURE[topic]:
        assert_preserved(value, json.loads(model_type.model_validate_json(json.dumps(value)).model_dump_json()))


def test_default_topic_names_are_unchanged():
    assert set(FIXTURE["topic_names"].values()) <= TopicCatalog(CONFIG.kafka).get_specs().keys()


def test_id_derived_from_recorded_arguments_is_unchanged():
    for case in FIXTURE["stable_ids"]:
        assert derive_id(*case["arguments"]) == case["id"]


def test_hashes_of_recorded_steps_are_unchanged():
    for case in FIXTURE["step_hashes"]:
        event = parse_event(json.dumps({"task_id": "t", **case["step"]}).encode())
        assert [digest.hex() for digest in hash_step(event)] == case["hashes"], case["step"]


def test_fingerprints_of_internal_alerts_are_unchanged():
    alert = find_alert("delivery_failed")
    assert alert["fingerprint"] in list_destination_fingerprints(alert["labels"]["destination"])
    assert FIXTURE["fleet_silent_fingerprint"] == FLEET_SILENT_FINGERPRINT


def test_recorded_input_gives_the_recorded_ids_and_fingerprints(rerun_stages):
    def list_identities(records):
        return {
            (record.get("name") or record["command"], record["id"], record.get("fingerprint")) for record in records
        }

    alerts = [
        alert for alert in FIXTURE["alerts"] if alert["status"] == "firing" and alert["name"] != "delivery_failed"
    ]
    commands = [command for command in FIXTURE["commands"] if command["author"] == "haltwire"]
    assert list_identities(alerts + commands) <= list_identities(rerun_stages.read_output_records())


@pytest.mark.parametrize(("stage_name", "partition"), STAGE_PARTITIONS[:-1])
def test_recorded_input_gives_the_recorded_row_keys(rerun_stages, stage_name, partition):
    """A row under a key that the code no longer uses survives a round trip, and is never read."""
    stage = rerun_stages.stages[STAGE_TYPES[stage_name], partition]
    stage.check_inputs(rerun_stages.now)
    tables = stage.tables
    for name, rows in get_recorded_tables(stage_name, partition).items():
        # These come from operators' requests and from a recreated topic, which `phases` does not include.
        if name not in {"raises", *SPEND_TABLES}:
            assert {key for key in rows if not key.startswith("rewinds/")} <= tables[name].rows.keys(), name


def test_recorded_input_gives_the_recorded_detector_state_keys(rerun_stages):
    def list_state_keys(tasks):
        states = [task[DETECTOR_STATE_INDEX] for task in tasks.values()]
        return {key for state in states for key in (*state, *state.get("loop", ()))}

    recorded = get_recorded_tables("task", 0)["tasks"] | get_recorded_tables("task", 1)["tasks"]
    assert list_state_keys(recorded) <= list_state_keys(json.loads(encode_json(rerun_stages.get_tasks())))


@pytest.mark.parametrize(("stage_name", "partition"), STAGE_PARTITIONS[:-1])
def test_recorded_input_gives_each_value_at_its_recorded_position(rerun_stages, stage_name, partition):
    """Two fields of one type that swap positions in a row survive a round trip, and change their meaning.

    Texts may be reworded, and a spend key may have more labels.
    """
    tables = rerun_stages.stages[STAGE_TYPES[stage_name], partition].tables
    for name, rows in get_recorded_tables(stage_name, partition).items():
        if name not in UNCOMPARED_TABLES:
            recorded = {key: row for key, row in rows.items() if name != "tasks" or key in COMPARED_TASKS}
            differences = find_differences(recorded, json.loads(encode_json(tables[name].rows)), name)
            assert [
                text
                for text in differences
                if not re.search(r"/(summary|reason) is (?!missing)|tasks/.* is '[-\d]+\\n.*expected '[-\d]{10}", text)
            ] == []


def test_recorded_spend_gives_the_same_budget_states_as_the_recorded_input(rerun_stages):
    stages = create_stages(CHECKPOINT_TIME)
    add_commands(stages, FIXTURE["commands"])
    stages.stored[FleetStage] = load_chunks("fleet")
    stages.restart_stage((FleetStage, 1))
    restored, rerun = (source.stages[FleetStage, 1].tables["accounts"].rows for source in (stages, rerun_stages))
    for key in ("month\n2026-03", "day\n2026-03-02\nlab"):
        states = [
            (row.scope, row.spend_nano_usd, row.exceeded_limit, row.revision, row.command and row.command.id)
            for row in (restored[key], rerun[key])
        ]
        assert states[0] == states[1]
    assert stages.read_output_records() == []


def test_recorded_envelopes_give_the_recorded_delivery_metadata_keys_and_alert_origins():
    stages = create_stages(CHECKPOINT_TIME)
    stages.restart_stage((DeliveryStage, 0))
    stage, topic = stages.stages[DeliveryStage, 0], stages.topics.delivery
    for value in FIXTURE["envelopes"]["delivery"]:
        stages.publisher.send_bytes(topic, None, base64.b64decode(value), 0)
    records = stages.publisher.records[topic, 0]
    stage.process_fetch(stage.input_partitions[topic], Fetch(records, len(records), CHECKPOINT_TIME), CHECKPOINT_TIME)

    def get_origins(rows):
        return {row["alert"]["id"]: row["origin"] for row in rows.values() if row["origin"] != "delivery"}

    recorded = get_recorded_tables("delivery", 0)
    assert recorded["facts"].keys() <= stage.tables["facts"].rows.keys()
    assert get_origins(json.loads(encode_json(stage.tables["alerts"].rows))) == get_origins(recorded["alerts"])


def test_task_and_fleet_stages_restored_from_checkpoints_continue_as_the_release_did():
    continuation, stages = FIXTURE["continuation"], create_stages(CHECKPOINT_TIME)
    add_commands(
        stages, [command for command in FIXTURE["commands"] if command["id"] not in continuation["record_ids"]]
    )
    stages.publisher.records.clear()
    for stage_name, partition in STAGE_PARTITIONS[:-1]:
        chunks = stages.stored[STAGE_TYPES[stage_name]] = load_chunks(stage_name)
        # New records must follow the checkpoint's offsets. Those before them are never read.
        for topic, offset in parse_checkpoints(chunks, partition)["positions"].items():
            stages.publisher.records[topic, partition] = [None] * offset
    for stage_key in list(stages.stages):
        stages.restart_stage(stage_key)

    stages.produce_events(continuation["events"])
    stages.run_rounds(continuation["seconds"])
    recorded_ids = {record["id"] for record in FIXTURE["alerts"] + FIXTURE["commands"]}
    written_ids = {record["id"] for record in stages.read_output_records()}
    assert set(continuation["record_ids"]) <= written_ids
    assert written_ids & recorded_ids <= set(continuation["record_ids"])
    assert stages.read_daily_spend() == continuation["spend_usd"]


def test_dispatcher_restored_from_checkpoint_sends_only_pending_notifications():
    notifications = restore_dispatcher().simulate_delivery(CHECKPOINT_TIME + 60)
    assert {notification.receiver for notification in notifications} == {"failing"}


def test_dispatcher_restored_from_checkpoint_resolves_a_notified_alert():
    dispatcher, fingerprint = restore_dispatcher(), find_alert("false_success")["fingerprint"]
    dispatcher.process_request(
        ResolveAlert(fingerprint=fingerprint, author="on-call", reason="Refunded"), CHECKPOINT_TIME
    )
    notifications = dispatcher.simulate_delivery(CHECKPOINT_TIME + 60)
    resolved = {(item.receiver, *item.alerts) for item in notifications if item.status == "resolved"}
    assert resolved == {("pager", fingerprint), ("chat", fingerprint)}


def test_dispatcher_restored_from_checkpoint_resolves_its_internal_alert_when_the_receiver_is_removed():
    dispatcher = restore_dispatcher()
    dispatcher.apply_config(Config())
    resolved = {alert.fingerprint for alert in dispatcher.drain_emitted_alerts() if alert.status == "resolved"}
    assert find_alert("delivery_failed")["fingerprint"] in resolved
