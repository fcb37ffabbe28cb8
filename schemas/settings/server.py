"""The `server:` section."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr, field_validator

from haltwire.schemas.settings.base import Settings

DEFAULT_LISTEN = "127.0.0.1:4318"
DEFAULT_GRPC_PORT = 4317


def split_address(address: str) -> tuple[str, int]:
    """Parse `host:port`, `[::1]:port` or a bare port. The default host is loopback."""
    host, _, port = address.strip().rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535) or "/" in host:
        raise ValueError(f"expected HOST:PORT, like {DEFAULT_LISTEN}")
    return host.strip("[]") or "127.0.0.1", int(port)


def join_address(host: str, port: int | None) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _validate_address(address: str) -> str:
    split_address(address)
    return address


def _validate_grpc_address(address: str | Literal[False]) -> str | Literal[False]:
    return False if not address or address.lower() in ("off", "false") else _validate_address(address)


def validate_advertised_url(url: str) -> str:
    parts = urlsplit(url := url.strip().rstrip("/"))
    if url and (parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or "@" in url):
        raise ValueError("expected an HTTP URL without credentials, like http://10.0.0.5:4318")
    return url


class NamedToken(Settings):
    name: str = Field(min_length=1, max_length=200)
    """Recorded as the author of each request with this token."""
    token: SecretStr
    role: Literal["operator", "viewer"] = "operator"
    """A viewer sees everything, and changes nothing."""

    @field_validator("token")
    @classmethod
    def _reject_blank_token(cls, token: SecretStr) -> SecretStr:
        """A blank token would be ignored, and a worker with no other token requires none on loopback."""
        if not token.get_secret_value().strip():
            raise ValueError("the token is empty")
        return token


class Server(Settings):
    listen: Annotated[str, AfterValidator(_validate_address)] = DEFAULT_LISTEN
    """A non-loopback address requires a token."""
    grpc_listen: Annotated[Literal[False] | str, AfterValidator(_validate_grpc_address)] | None = None
    """The address for OTLP over gRPC, or `off`. Default: port 4317 of `listen`'s host, if `listen` has port 4318."""
    advertised_url: Annotated[str, AfterValidator(validate_advertised_url)] = ""
    """Where other workers reach this one. Default: $HALTWIRE_ADVERTISED_URL, or else derived from `listen`."""
    agent_token: SecretStr | None = None
    """Authorizes sending telemetry and reading commands. Default: $HALTWIRE_AGENT_TOKEN."""
    operator_token: SecretStr | None = None
    """Authorizes every request, including halts. Default: $HALTWIRE_OPERATOR_TOKEN."""
    tokens: list[NamedToken] = []
    """A token for each person or script."""
    metrics_token: SecretStr | None = None
    """Authorizes only reading /metrics. Default: $HALTWIRE_METRICS_TOKEN."""
    max_body_mib: int = Field(32, ge=1, le=256)
    """The maximum size of a request body, after decompression."""
