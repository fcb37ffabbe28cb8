"""The `kafka:` section, and the messages for connection errors."""

import socket

import pytest
from pydantic import ValidationError

from haltwire.common.kafka import build_client_options, explain_kafka_error
from haltwire.schemas.errors import BrokerError
from haltwire.schemas.settings.kafka import Kafka
from haltwire.streams.kafka import admin
from tests.support.programs import find_free_port

SASL = {"username": "alice", "password": "hunter2"}


@pytest.mark.parametrize(
    ("section", "protocol"),
    [
        ({}, "PLAINTEXT"),
        ({"tls": "false"}, "PLAINTEXT"),
        ({"tls": "True"}, "SSL"),
        ({"tls": {}}, "SSL"),
        ({"sasl": SASL}, "SASL_SSL"),
        ({"sasl": SASL, "tls": "false"}, "SASL_SSL"),
        ({"sasl": SASL | {"allow_plaintext": "true"}}, "SASL_PLAINTEXT"),
        ({"sasl": SASL | {"allow_plaintext": "true"}, "tls": "true"}, "SASL_SSL"),
    ],
)
def test_sasl_uses_tls_unless_allow_plaintext_is_set(section, protocol):
    assert build_client_options(Kafka.model_validate(section))["security.protocol"] == protocol


def test_client_options_default_to_python_ca_file(monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", __file__)
    assert build_client_options(Kafka(tls=True))["ssl.ca.location"] == __file__


def test_connect_with_sasl_starts_with_tls_handshake(monkeypatch):
    monkeypatch.setattr(admin, "CONNECT_TIMEOUT_S", 2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with pytest.raises(BrokerError, match=r"no response; does this port use TLS\?"):
            admin.connect_admin_client(Kafka(brokers=f"127.0.0.1:{listener.getsockname()[1]}", sasl=SASL))
        listener.settimeout(30)
        with listener.accept()[0] as connection:
            assert connection.recv(2) == b"\x16\x03"


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"tls": {"ca_file": "/missing.pem"}}, "kafka.tls.ca_file: /missing.pem: No such file or directory"),
        ({"tls": {"ca_file": "/"}}, "kafka.tls.ca_file: /: Is a directory"),
        ({"tls": {"ca_file": __file__}}, "kafka.tls.ca_file holds no PEM certificate"),
        ({"tls": {"cert_file": __file__, "key_file": __file__}}, "kafka.tls.cert_file holds no PEM certificate"),
        ({"sasl": SASL | {"password": "${PASSWORD}"}}, "the kafka section needs PASSWORD, which is not set"),
        ({"brokers": "SASL_SSL://127.0.0.1:1"}, "expected brokers as host:port"),
        ({"brokers": " "}, "expected brokers as host:port"),
    ],
)
def test_connect_with_unusable_settings_names_setting(section, message):
    with pytest.raises(BrokerError) as raised:
        admin.connect_admin_client(Kafka.model_validate({"brokers": f"127.0.0.1:{find_free_port()}"} | section))
    assert str(raised.value).startswith(message)


@pytest.mark.parametrize(
    ("librdkafka_error", "expected_key"),
    [
        ("SASL authentication error: Authentication failed: Invalid username or password", "kafka.sasl"),
        ("SSL handshake failed: error:0A000086:SSL routines::certificate verify failed: broker", "kafka.tls.ca_file"),
        ("Receive failed: error:0A000412:SSL routines::ssl/tls alert bad certificate: SSL", "kafka.tls.cert_file"),
        ("ssl.key.location failed: error:0A080009:SSL routines::PEM lib", "kafka.tls.key_password"),
    ],
)
def test_explain_kafka_error_names_config_key(librdkafka_error, expected_key):
    assert expected_key in explain_kafka_error(
        f"ssl://broker:9093/bootstrap: {librdkafka_error} (after 3ms in state CONNECT)"
    )


def test_explain_kafka_error_preserves_unknown_message():
    assert explain_kafka_error("broker:9093/bootstrap: Something new (after 3ms in state UP)") == "Something new"


@pytest.mark.parametrize("topics", [{"control": "agent.tasks"}, {"alerts": "out", "dead_letters": "out"}])
def test_topic_settings_reject_shared_output_topic(topics):
    with pytest.raises(ValidationError, match="must each be a dedicated topic"):
        Kafka(topics=topics)
