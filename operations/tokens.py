"""Roles and their tokens. The command line imports this module, so it must not import the server."""

import hmac
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import combinations

from pydantic import SecretStr

from haltwire.common.urls import is_loopback
from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.settings.base import has_unset_variable
from haltwire.schemas.settings.server import Server


class Role(IntEnum):
    ANYONE = 0
    METRICS = 1
    AGENT = 2
    VIEWER = 3
    OPERATOR = 4

    def includes_role(self, required: Role) -> bool:
        """Each role includes the lower ones, with two exceptions.

        Agents cannot read metrics, which show every team's spend. Viewers cannot send events, which cause halts.
        """
        return self >= required and (self, required) not in ((Role.AGENT, Role.METRICS), (Role.VIEWER, Role.AGENT))


@dataclass(frozen=True, slots=True)
class Credential:
    role: Role
    token: str = field(repr=False)
    name: str = ""
    """Empty for a role's shared token."""


def list_credentials(server: Server) -> list[Credential]:
    """Return the non-empty tokens, lowest role first. The configuration takes precedence over the environment."""
    shared = {Role.METRICS: server.metrics_token, Role.AGENT: server.agent_token, Role.OPERATOR: server.operator_token}
    credentials = [Credential(role, _get_shared_token(role, secret)) for role, secret in shared.items()]
    credentials += [
        Credential(Role[named.role.upper()], named.token.get_secret_value().strip(), named.name)
        for named in server.tokens
    ]
    return sorted((credential for credential in credentials if credential.token), key=lambda item: item.role)


def find_credential(token: str, credentials: Iterable[Credential]) -> Credential | None:
    """Return the first of `credentials` that has `token`."""
    token_bytes = token.strip().encode(errors="replace")
    matches = (item for item in credentials if hmac.compare_digest(token_bytes, item.token.encode(errors="replace")))
    return next(matches, None)


def get_client_token(server: Server) -> str:
    """Return the token that the command line sends: the user's own, or else the shared operator token."""
    token = os.environ.get("HALTWIRE_TOKEN", "").strip() or _get_shared_token(Role.OPERATOR, server.operator_token)
    # The configuration may reference a secret that only the workers have.
    return _get_shared_token(Role.OPERATOR, None) if has_unset_variable(token) else token


def check_tokens(server: Server, host: str) -> None:
    """Raise `HaltwireError` if a non-loopback `host` has no token, or if two tokens are the same."""
    credentials = list_credentials(server)
    if all(credential.role is Role.METRICS for credential in credentials) and not is_loopback(host):
        raise HaltwireError(
            f"listening on {host} requires a token, since it is not a loopback address: set server.agent_token and "
            "server.operator_token, or HALTWIRE_AGENT_TOKEN and HALTWIRE_OPERATOR_TOKEN"
        )
    for first, second in combinations(credentials, 2):
        if first.token == second.token:
            names = " and ".join(item.name or item.role.name.lower() for item in (first, second))
            raise HaltwireError(f"the {names} tokens are the same; give each its own")


def _get_shared_token(role: Role, secret: SecretStr | None) -> str:
    return (secret.get_secret_value() if secret else os.environ.get(f"HALTWIRE_{role.name}_TOKEN", "")).strip()
