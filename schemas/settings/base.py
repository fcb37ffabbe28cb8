"""The base model and field types of the configuration."""

import re
from decimal import Decimal
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

SECONDS_PER_UNIT = {"y": 365 * 86400, "w": 7 * 86400, "d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_DURATION_PART = r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d|w|y) ?"


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _skip_empty_keys(cls, value: Any) -> Any:
        """Use the default for a null value, as when all lines under a key are commented out."""
        if not isinstance(value, dict):
            return value
        return {key: item for key, item in value.items() if item is not None or key not in cls.model_fields}


def parse_duration(value: object) -> float:
    """Parse `30s`, `5m` or `1h30m` to seconds. A number, passed from Python, is already in seconds."""
    if isinstance(value, int | float):
        return value
    text = str(value).strip().lower()
    if text != "0" and not re.fullmatch(f"({_DURATION_PART})+", text):
        raise ValueError("expected a duration with its unit, like 30s, 5m or 4h")
    return sum(float(amount) * SECONDS_PER_UNIT[unit] for amount, unit in re.findall(_DURATION_PART, text))


def validate_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise ValueError("expected an IANA time zone, like UTC or Asia/Tokyo") from None
    return name


def _strip_dollar_sign(value: object) -> object:
    return value.removeprefix("$") if isinstance(value, str) else value


Duration = Annotated[
    float,
    Field(ge=0, le=400 * 86400),
    BeforeValidator(parse_duration),
    WithJsonSchema({"type": "string", "pattern": f"^(0|({_DURATION_PART})+)$"}),
]
UsdAmount = Annotated[Decimal, Field(ge=0, le=10**9), BeforeValidator(_strip_dollar_sign)]
ACCEPT_SINGLE_STRING = BeforeValidator(
    lambda value: [value] if isinstance(value, str) else value, json_schema_input_type=str | list[str]
)
NameList = Annotated[list[str], ACCEPT_SINGLE_STRING]


def has_unset_variable(text: str) -> bool:
    """Whether `text` has an unexpanded `${NAME}`, which CLI commands that need no secrets permit."""
    return "${" in text


class VariableValue(str):
    """The value of a variable, with its `source`: `NAME` or `file:PATH`."""

    source: str

    @classmethod
    def from_source(cls, value: str, source: str) -> Self:
        variable = cls(value)
        variable.source = source
        return variable
