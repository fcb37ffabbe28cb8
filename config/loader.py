"""Loads a YAML file into a pydantic model. Each error names the file, the line and the key."""

import difflib
import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from haltwire.config.variables import resolve_variable
from haltwire.schemas.errors import ConfigError
from haltwire.schemas.settings.base import VariableValue

MAX_BYTES = 1024 * 1024
MAX_VALUES = 100_000  # aliases can expand a small file exponentially
MAX_DEPTH = 50

type Location = tuple[str | int, ...]

_VARIABLE = re.compile(r"\$(\$?)\{(file:(?!-)[^}]+?|\w+)(?::-([^}]*))?\}")
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()
_NULL_TAG = "tag:yaml.org,2002:null"
_MERGE_TAG = "tag:yaml.org,2002:merge"


def load_yaml[Model: BaseModel](path: Path, model: type[Model], *, unset: list[str] | None = None) -> Model:
    """Load `path`, or raise `ConfigError`.

    A `${NAME}` or `${file:PATH}` that has no value is an error, unless `unset` is provided:
    the name is then appended to `unset`, and the variable is left unexpanded.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path}: larger than the limit of {MAX_BYTES:,} bytes")
    document = _Document(path, unset)
    data = document.parse_content(content)
    try:
        return model.model_validate({} if data is None else data)
    except ValidationError as error:
        errors = [document.build_error(details["loc"], _describe_error(details, model)) for details in error.errors()]
        raise ConfigError("\n".join(dict.fromkeys(map(str, errors)))) from None


class _Document:
    """Keeps every scalar as a string for the model to parse, so that `no` is not a boolean and `0.10` is exact."""

    def __init__(self, path: Path, unset: list[str] | None) -> None:
        self._path = path
        self._unset = unset
        self._lines: dict[Location, int] = {}
        self._value_count = 0

    def parse_content(self, content: bytes) -> Any:
        try:
            root = yaml.compose(content, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = "indent with spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
            hint = '; inside { } or [ ], put "${NAME}" in quotes' if "but got '{'" in str(problem) else ""
            if any(_NO_BREAK_SPACE in source_line for source_line in content.splitlines()[max(0, line - 2) : line]):
                hint += "; this line or the one before has a no-break space, as pasted text often does"
            raise ConfigError(f"{self._path}:{line}: not YAML: {problem}{hint}") from None
        except yaml.YAMLError:
            raise ConfigError(f"{self._path}: not UTF-8 text") from None
        except RecursionError:
            raise self.build_error((), f"nested deeper than {MAX_DEPTH} levels") from None
        return None if root is None else self._convert_node(root, ())

    def build_error(self, location: Location, message: str) -> ConfigError:
        known_location = next((location[:n] for n in range(len(location), 0, -1) if location[:n] in self._lines), ())
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
        return ConfigError(f"{self._path}:{self._lines.get(known_location, 1)}: {key + ': ' if key else ''}{message}")

    def _convert_node(self, node: yaml.Node, location: Location) -> Any:
        self._value_count += 1
        if self._value_count > MAX_VALUES or len(location) > MAX_DEPTH:
            raise self.build_error(location[:1], f"more than {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        self._lines.setdefault(location, node.start_mark.line + 1)
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, location)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert_node(item, (*location, index)) for index, item in enumerate(node.value)]
        if full_match := _VARIABLE.fullmatch(node.value):
            return self._expand_variable(full_match, location)
        return (
            None
            if node.tag == _NULL_TAG
            else _VARIABLE.sub(lambda match: self._expand_variable(match, location), node.value)
        )

    def _convert_mapping(self, node: yaml.MappingNode, location: Location) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        explicit: dict[str, Any] = {}
        for key, value in node.value:
            if key.tag == _MERGE_TAG:
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    inherited = self._convert_node(source, (*location, "<<"))
                    if not isinstance(inherited, dict):
                        raise self.build_error((*location, "<<"), "expected keys and values")
                    merged = inherited | merged
                continue
            if not isinstance(key, yaml.ScalarNode):
                raise self.build_error(
                    location, "expected a name as the key; put text that starts with { or [ in quotes"
                )
            self._lines[(*location, key.value)] = key.start_mark.line + 1
            if key.value in explicit:
                raise self.build_error((*location, key.value), "duplicate key")
            explicit[key.value] = self._convert_node(value, (*location, key.value))
        return merged | explicit

    def _expand_variable(self, match: re.Match[str], location: Location) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        file = self._path.parent / name.removeprefix("file:") if name.startswith("file:") else None
        source = f"file:{file.absolute()}" if file else name
        if value := resolve_variable(source):
            return VariableValue.from_source(value, source)
        if default is not None:
            return default
        if self._unset is None:
            cause = f"{file} is empty or cannot be read" if file else f"the environment variable {name} is not set"
            raise self.build_error(location, cause)
        self._unset.append(name)
        return match[0]


def _describe_error(details: ErrorDetails, model: type[BaseModel]) -> str:
    if details["type"] == "extra_forbidden":
        keys = _list_valid_keys(model, details["loc"][:-1])
        suggestions = difflib.get_close_matches(str(details["loc"][-1]), keys, n=1)
        return (
            f"unknown key; did you mean {suggestions[0]}?"
            if suggestions
            else f"unknown key; expected one of {', '.join(keys)}"
        )
    if details["type"] in ("model_type", "dict_type"):
        return "expected keys and values"
    if details["type"] == "missing":
        return "missing"
    return re.sub(r"^(Input|String) should (be|have|match)", "expected", details["msg"]).removeprefix("Value error, ")


def _list_valid_keys(model: type[BaseModel], location: Location) -> list[str]:
    schema = model.model_json_schema()

    def resolve_node(node: dict[str, Any]) -> dict[str, Any]:
        if "$ref" in node:
            return resolve_node(schema["$defs"][node["$ref"].rpartition("/")[2]])
        return resolve_node(node["anyOf"][0]) if "anyOf" in node else node

    node = resolve_node(schema)
    for part in location:
        child = node.get("properties", {}).get(part) or node.get("items") or node.get("additionalProperties")
        node = resolve_node(child or {})
    return list(node.get("properties", {}))
