"""Writes the engine's masking settings to the control topic."""

from haltwire.schemas.config import Config
from haltwire.schemas.masking_policy import MASKING_POLICY_KEY, MaskingPolicy
from haltwire.schemas.settings.base import VariableValue
from haltwire.streams.kafka.publisher import Publisher


async def publish_masking_policy(config: Config, published: MaskingPolicy) -> MaskingPolicy:
    """Write the policy of `config` unless it equals `published`, and return it. Raises `BrokerError`."""
    # Every agent can read the record, and a pattern that comes from a variable may be the secret itself.
    patterns = [pattern for pattern in config.mask if not isinstance(pattern.pattern, VariableValue)]
    policy = MaskingPolicy(mask=patterns, drop_content=config.drop_content)
    if policy != published:
        publisher = Publisher(config.kafka)
        try:
            value = None if policy == MaskingPolicy() else policy.model_dump_json().encode()
            publisher.send_bytes(config.kafka.topics.control, MASKING_POLICY_KEY, value)
            await publisher.flush(config.kafka.session_timeout)
        finally:
            publisher.close()
    return policy
