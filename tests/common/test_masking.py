import json
import random
from urllib.parse import quote

import msgspec
import pytest
from pydantic import BaseModel

from haltwire.common import secret_patterns, vendor_tokens
from haltwire.common.digests import hash_step, parse_step_args
from haltwire.common.masking import Masker
from haltwire.common.secret_patterns import mask_secrets
from haltwire.ingest.dead_letters import build_dead_letter
from haltwire.ingest.event_masking import mask_event
from haltwire.schemas.event_parser import parse_event
from haltwire.schemas.events import MAX_EVENT_BYTES
from tests.support.events import make_end, make_start, make_step, make_steps, make_verdict, run_replay

S = "Zq7wXv93LmT2"
"""The secret value used by every test."""
masker = Masker()

SECRET_TEXTS = [
    f"password={S}",
    f"DB_PASSWORD = '{S} and more {S}'",
    f"user: sam\npassword: correct horse {S}\nhost: db",
    f"Password: {S}",
    f"the password is {S}.",
    f"password=a&b{S}",
    f"password=a\\{S}",
    f"client_secret={S}&scope=read",
    f"AWS_SECRET_ACCESS_KEY={S}",
    f"OPENAI_KEY={S}{S}",
    f"X-Api-Key: {S}",
    f"userPin: {S}",
    f"Authorization: Bearer {S}",
    f"authorization: Basic {S}==",
    f'Authorization: Digest username="sam", response="{S}"',
    f"sent Bearer {S}",
    f"sent Basic {S}==",
    f"Set-Cookie: a=1; sid={S}; Path=/",
    f"https://sam:{S}@db.example/x",
    f"https://{S}@git.example/x",
    f"postgres://sam:a/b#{S}@db:5432/x",
    f"redis://:p@{S}@cache",
    f"https:\\/\\/sam:{S}@db.example",
    f"https://a.example/in?access_token={S}&page=2",
    f"https://a.example/in#id_token={S}",
    f"https://a.example/in?key={S}",
    f"https://a.example/cb?state=1&code={S}",
    f"https://a.example/f?X-Amz-Signature={S}",
    f"https://a.example/f?sv=1&sig={S}",
    f"https://a.example/p;jsessionid={S}",
    f"https://a.example/p?user[password]={S}",
    f"https://a.example/p?user%5Bpassword%5D={S}",
    f"https://hooks.slack.com/services/T0/B0/{S}",
    f"curl -u sam:{S} https://a.example",
    f"mysql --password {S} shop",
    f"deploy --api-key={S}",
    f"<password>{S}</password>",
    f'<input type="password" name="x" value="{S}">',
    f'page.fill("#password", "{S}")',
    f"page.fill('input[type=password]', '{S}')",
    f"""page.fill("input[name='password']", "{S}")""",
    f'''{{"selector": "input[name='password']", "text": "{S}"}}''',
    f"{{'token': b'{S}'}}",
    f'{{"password": "a\\"b, {S}"}}',
    f'{{"password": "\\\\", "token": "{S}"}}',
    f'{{"credentials": {{"a": {{"b": "}}"}}, "c": "{S}"}}}}',
    f'{{"api_keys": ["a", "{S}"]}}',
    f'{{"access_tokens": ["{S}"]}}',
    f'{{"text": "{S}", "selector": "#passwordInput"}}',
    f'[{{"name": "Authorization", "value": "{S}"}}]',
    f'[["Authorization", "{S}"]]',
    f"-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4\n{S}\n-----END RSA PRIVATE KEY-----",
    f"Incorrect key: sk-proj-{S}{S}",
    f"ghp_{S}{S}",
    f"xoxb-1-{S}",
    f"eyJhbGciOiJIUzI1NiJ9.{S}.{S}",
    f"mysql -u root -p{S} shop",
    f"/usr/bin/mysqldump -h db \\\n  -p'a {S}' shop",
    f'cd /tmp\nmariadb -p"{S}"',
    f"sshpass -p {S} ssh -p 22 host",
    f"docker login -u sam -p '{S}' registry.example",
    f"echo {S} | docker login -u sam --password-stdin",
    f"echo '{S}' | sudo -S reboot",
    f"redis-cli -h cache -a {S} ping",
    f"sqlcmd -U sa -P {S}",
    f"ldapsearch -D cn=admin -w {S}",
    f"smbclient //host/share -U sam%{S}",
    f"keytool -list -storepass {S}",
    f"openssl rsa -passin pass:{S}",
    f"Connect-Server -Password {S}",
    f"https://api.telegram.org/bot7001234567:AAF{S}{S}{S}/getMe",
    f"https://mainnet.infura.io/v3/{S}{S}",
    f"https://chat.example/hooks/{S}{S}?a=1",
    f"https://a.example/reset-password/{S}{S}",
    f"https://a.webhook.office.com/webhookb2/1@2/IncomingWebhook/{S}/3",
    f"SG.{S}{S}.{S}{S}",
    f"ya29.{S}{S}{S}",
    f"first\nshpat_{S}{S}",
    f"密钥pplx-{S}{S}",
    f"newvendor_live_{S}{S}{S}",
]
SECRET_DATA = [
    {"a": [{"b": {"newPassword": S}}]},
    {"password_confirmation": S},
    {"headers": {"X-Auth-Token": S}},
    {"headers": [["Cookie", S]]},
    {"headers": [{"name": "Authorization", "value": S}]},
    {"auth": ["sam", S]},
    {"fields": [{"selector": "input[type=password]", "text": S}]},
    {"stripe_key": S + S},
    {"refresh_tokens": [S]},
    {f"https://sam:{S}@a.example": 1},
    {"command": ["mysql", "-u", "root", f"-p{S}", "shop"]},
    {"command": ["sshpass", "-p", f"a {S}", "ssh"]},
    {"arguments": ["--user", "sam", "--password", S]},
    {"customer_ssn": S},
]
NON_SECRET_TEXTS = [
    "tokens: 5",
    '{"max_tokens": 500, "input_tokens": 12, "token_count": 3, "tokenizer": "bpe"}',
    "author: Ada; authority=local; authors: 3",
    "PASS: test_login (12 passed, 0 failed), bypass=1, passenger: Ada, passport: valid",
    "shipping: 4.99, SHIPPING=free, spin: up, design=flat",
    "signature: def add(a, b)",
    "Enter your password to continue",
    '{"key": "Enter", "sort_key": "created_at", "keyword": "shoes", "session_id": "chat-17"}',
    '{"has_password": true, "token": null}',
    "write to sam@shop.example or see https://shop.example:8443/@sam?q=red%20shoes&page=2",
    "the bearer of bad news has basic understanding",
    "task-0123456789abcdef0123 and risk_assessment_for_the_quarter",
    "if token == expected: Token::new()",
    "#password",
    "mkdir -p out && ssh -p 22 host; mysql -u root -p shop; cp -pr a b; ls -a; git log -p main",
    "docker run --name mysql -p3306:3306 mysql; docker run --name mongo -p 27017:27017 mongo",
    "find /var/lib/mysql -print; grep -P a+ archive.zip; sort -S 1G; llm --max-tokens 5",
    "pi_3MtwBwLkdIwHu7ix28a3tqPa chatcmpl-B9MBs8CjcvOU2jLn4n570S5qMJKcT toolu_01A09q90qw90lq917835lq9",
    "resp_67ccd2bed1ec8190b14f964abc0542670bb6a6b452d3795b test_ShouldReturn404WhenTheUserIsNotFoundInCache",
    "npm_package_dependencies_react hf_hub_download_with_retries secret_manager_client_factory",
    "https://a.example/orders/3f2b8c1e-9d4a-4b7e-8c21-5a6f0e9d1b34/commit/9fceb02d0ae598e95dc970b74767f19372d61af8",
    "src/hooks/useLocalStorageState2.ts https://a.example/docs/webhooks/getting-started-in-2026",
]


@pytest.mark.parametrize("text", SECRET_TEXTS)
def test_mask_text_masks_secret_in_json_and_url_encodings(text):
    encoded = json.dumps({"body": text})
    wrapped = [text, f"failed: {text} (401)" if "\n" not in text else text]
    for variant in wrapped:
        assert S not in masker.mask_text(variant)
        assert S not in json.dumps(masker.mask_value({"a": [variant]}))
    assert S not in masker.mask_text(encoded)
    assert S not in masker.mask_text(json.dumps({"log": encoded}))
    assert S not in masker.mask_text("https://a.example/go?next=" + quote(text, safe=""))
    assert S not in masker.mask_text("next=" + quote("to=" + quote(text, safe=""), safe=""))


@pytest.mark.parametrize("data", SECRET_DATA)
def test_secret_in_data_is_masked_as_value_json_and_repr(data):
    assert S not in json.dumps(masker.mask_value(data))
    assert S not in masker.mask_text(json.dumps(data))
    assert S not in masker.mask_text(repr(data))


@pytest.mark.parametrize("text", NON_SECRET_TEXTS)
def test_masker_leaves_non_secret_text_unchanged(text):
    assert masker.mask_text(text) == text
    if text.startswith("{"):
        assert masker.mask_value(json.loads(text)) == json.loads(text)


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        (f"https://sam:{S}@a.example/in?token={S}&page=2", "https://***@a.example/in?token=***&page=2"),
        (f'{{"user": "sam", "password": "{S}", "n": 1}}', '{"user": "sam", "password": "***", "n": 1}'),
        ('{"pin": 1234, "n": 1}', '{"pin": ***, "n": 1}'),
        (f"denied: Authorization: Bearer {S} has expired", "denied: Authorization: Bearer *** has expired"),
    ],
)
def test_mask_text_preserves_surrounding_text_and_is_idempotent(text, masked):
    assert masker.mask_text(text) == masker.mask_text(masked) == masked


@pytest.mark.parametrize(
    "fields",
    [
        {"target": "#password", "args": {"whatever": S}},
        {"selector": "input[name=passwd]", "args": S},
        {"target": "#otp", "args": json.dumps({"text": S})},
        {"action": "enter_password", "args": {"text": S}},
        {"action": "update", "target": S, "args": {"password": S}},
    ],
)
def test_mask_step_masks_secret_argument_in_all_fields(fields):
    other_fields = {"result": f"Typed {S}", "error": f"{S} was refused", "url": f"https://a.example/{S}"}
    masked = masker.mask_step(fields | other_fields)
    assert S not in json.dumps(masked)
    assert masked["result"] == "Typed ***"


def test_mask_step_leaves_edit_of_auth_source_file_unchanged():
    fields = {"action": "edit", "target": "src/auth/signature.py", "args": {"content": "import hmac"}}
    assert masker.mask_step(fields) == fields


def test_mask_text_leaks_no_prefix_of_secret_at_truncation_point():
    for padding_length in range(60, 110):
        assert S[:3] not in masker.mask_text(f"{'x' * padding_length} https://sam:{S}@a.example {'y' * 2000}", 100)
    for padding_length in range(1050, 1100):
        assert S[:3] not in masker.mask_text(f"token={'x' * padding_length} https://sam:{S}@a.example", 100)


def test_masker_masks_custom_patterns():
    custom_masker = Masker([r"ACME-\d+", r"4\d{15}", "q*"])
    assert custom_masker.mask_value({"a": "see ACME-17", "card": 4111111111111111}) == {"a": "see ***", "card": "***"}
    assert not custom_masker.is_plain("ACME-17")


@pytest.mark.parametrize(
    "fields",
    [
        {"args": {"user": "sam", "password": f"my {S}"}},
        {"args": json.dumps({"login": {"token": S}})},
        {"target": "#password", "args": {"typed": S}, "result": f"Typed {S}"},
        {"url": f"https://a.example/in?token={S}"},
    ],
)
def test_dead_letter_of_record_truncated_at_any_offset_has_no_secret(fields):
    line = json.dumps({"task_id": "t", "action": "type", **fields, "cost_usd": -1})
    for malformed in (
        *(line[:end_index] for end_index in range(len(line) + 1)),
        line.replace('"', "'"),
        f"INFO {line}",
    ):
        assert S[:4] not in build_dead_letter(malformed.encode(), "bad", "f:1", masker).model_dump_json()


def test_may_hold_secret_has_no_false_negatives():
    rng = random.Random(1)
    pieces = [
        text[offset : offset + size]
        for text in SECRET_TEXTS
        for offset in range(0, len(text), 3)
        for size in (9, 14, 40)
    ]
    for _ in range(5000):
        text = "".join(rng.sample(pieces, rng.randint(1, 2)))
        assert masker.may_hold_secret(text) or mask_secrets(text) == text


def test_prefilters_change_no_result_on_mutated_text_or_events(monkeypatch):
    rng = random.Random(1)
    insertions = [*" \t\n\"'\\=:,]-_s1é\xa0\x1f\u2003号İ\ud800", '\\"', "\\n"]
    texts = []
    for text in SECRET_TEXTS * 4:
        index = rng.randrange(len(text))
        texts.append(text[:index] + rng.choice(insertions) + text[index + rng.randrange(2) :])
    values = [*texts, *(text.split(" ") for text in texts), *({text[:12]: S} for text in texts)]
    values += [{"selector": text[:20], "text": S} for text in texts]
    steps = [make_step(args=value) for value in values if "\\ud800" not in json.dumps(value)]
    raw_events = [json.dumps(step).encode() for step in steps]

    def mask_all():
        events = [parse_event(mask_event(parse_event(raw), raw, masker)) for raw in raw_events]
        return list(map(masker.mask_text, texts)), [parse_step_args(event.args) for event in events]

    filtered = mask_all()
    monkeypatch.setattr(secret_patterns, "_PREFILTERED_RULES", [(bool, mask) for _, mask in secret_patterns._RULES])
    monkeypatch.setattr(secret_patterns, "_has_any_hint", bool)
    monkeypatch.setattr(vendor_tokens, "_has_token_hint", bool)
    for actual, expected in zip(filtered, mask_all(), strict=True):
        assert actual == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"target": ["#password"], "args": {"typed": "123456789"}},
        {"action": "enterPin", "args": {"text": "123456789"}},
        {"result": "sent with\nSG.abcdefghijkl123456789.abcdefghijkl"},
        {"result": "SSN\xa0123456789"},
        {"result": "mysql\t-p123456789"},
    ],
)
def test_mask_event_finds_secret_whose_context_differs_in_json(fields):
    raw = json.dumps(make_step() | fields).encode()
    assert b"123456789" not in mask_event(parse_event(raw), raw, masker)


@pytest.mark.parametrize("text", ["50% off shopping", "design <b>keys</b>", "the session of sam@a.example", "ls -a"])
def test_may_hold_secret_is_false_for_ordinary_text(text):
    assert not masker.may_hold_secret(json.dumps(make_step(result=text, input_tokens=5)))


@pytest.mark.timeout(60)  # each takes under a second; in quadratic time, hours
@pytest.mark.parametrize(
    "unit",
    [
        "password",
        "token=",
        'token="\\',
        "\\",
        "token:[",
        "://a:",
        " ",
        "%25",
        "eyJ",
        "eyJaaaaaaaa-",
        '("',
        'name="',
        "--",
        " mysql -p",
        "1111 ",
        "/key/a1b2c3d4e5f6g7h8.",
    ],
)
def test_mask_text_on_repetitive_text_takes_linear_time(unit):
    text = "password=x key @ </ " + unit * (MAX_EVENT_BYTES // 2 // len(unit))
    assert masker.mask_text(text).startswith("password=***")


def test_mask_event_removes_secret_and_preserves_step_hashes():
    raw_events = [json.dumps(make_step(args={"password": S + end}, result=f"tried {S}{end}")).encode() for end in "ab"]
    sealed = [mask_event(parse_event(raw), raw, masker) for raw in raw_events]
    assert S.encode() not in b"".join(sealed)
    assert [hash_step(parse_event(raw)) for raw in sealed] == [hash_step(parse_event(raw)) for raw in raw_events]


def test_mask_event_returns_event_without_secret_unchanged():
    raw = json.dumps(make_step("task-1", task_type="price", input_tokens=5, cache_read_tokens=1, extra=1)).encode()
    assert mask_event(parse_event(raw), raw, masker) is raw


def test_replay_writes_no_secret_to_records_or_tables():
    config = {
        "mask": [r"ACME-\w+"],
        "budgets": [{"name": "task", "per": "task", "limit_usd": 1}, {"name": "day", "per": "day", "limit_usd": 2}],
        "conduct": [{"name": "few", "at_most": 3}],
        "detectors": {"loop": {"halt": True, "repeats": 6}},
    }
    labels = {"api_key": S, "hook": f"https://sam:{S}@a.example", "customer": f"ACME-{S}"}
    calls = [{"result": text, "error": text, "target": text, "args": {"q": text}} for text in SECRET_TEXTS]
    calls += [{"args": data, "result": "no"} for data in SECRET_DATA]
    calls += [{"target": "#password", "args": {"text": S}, "result": f"Typed {S}"}]
    calls += [{"target": S, "args": {"password": S}, "result": "no"}, {"action": f"curl -u sam:{S}", "result": "no"}]
    shared = {"url": f"https://sam:{S}@a.example/?token={S}", "items": 0, "model": f"m?key={S}", "input_tokens": 10**6}
    events = []
    for number, call in enumerate(calls):
        for task, length in ((f"looped{number}", 7), (f"open{number}", 5)):
            events += [
                make_start(task, labels=labels, agent=f"token={S}"),
                *make_steps([call] * length, task, **shared),
            ]
        events += [make_verdict(f"looped{number}", 8, source=f"db://u:{S}@h"), make_end(f"looped{number}", 9)]
        events += [json.dumps(make_step(**call, cost_usd=-1))]
    events += [make_end(f"failed{number}", 10, "failed", labels=labels) for number in range(20)]

    result = run_replay(events, config, until=60)

    assert len(result.get_firing("loop")) >= len(calls)
    assert {"few", "empty_streak", "false_success", "failure_rate", "budget_exceeded"} <= {
        a.name for a in result.get_firing()
    }
    assert [record for record in result.records if S in record.model_dump_json()] == []
    for table in (*result.engine.tasks.tables.values(), *result.engine.fleet.tables.values()):
        assert S.encode() not in msgspec.msgpack.encode(table.rows, enc_hook=BaseModel.model_dump)
