"""Field declarations for the schema, and conversion between sections and dictionaries."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import field, fields
from typing import Any, NamedTuple

from negaposi_recipe.utils.errors import UserError


class Rule(NamedTuple):
    accepts: Callable[[Any], bool]
    description: str


def require_integer(minimum: int) -> Rule:
    return Rule(lambda value: type(value) is int and value >= minimum, f"an integer >= {minimum}")


def require_number(below: float = math.inf) -> Rule:
    limit = "" if below == math.inf else f" and < {below}"
    return Rule(lambda value: type(value) in (int, float) and 0 <= value < below, f"a number >= 0{limit}")


def require_choice(*choices: str) -> Rule:
    return Rule(lambda value: value in choices, " or ".join(choices))


def allow_value(special: str | None, rule: Rule) -> Rule:
    """Extend `rule` to accept the value `special`."""
    return Rule(lambda value: value == special or rule.accepts(value), f"{rule.description}, or {special or 'null'}")


BOOLEAN = Rule(lambda value: type(value) is bool, "true or false")
AUTO_OR_BOOLEAN = allow_value("auto", BOOLEAN)
STRING = Rule(lambda value: type(value) is str and value != "", "a name or a path")
STRING_LIST = Rule(
    lambda value: isinstance(value, list) and all(map(STRING.accepts, value)), "a list of names, such as [nli]"
)
STRING_MAP = Rule(
    lambda value: isinstance(value, dict) and all(name is None or type(name) is str for name in value.values()),
    "a mapping from names to names",
)


NUMBER_MAP = Rule(
    lambda value: isinstance(value, dict) and all(map(require_number().accepts, value.values())),
    "a mapping to numbers >= 0, such as {Irrelevant: 0}",
)


def setting(rule: Rule | None = None, affects_weights: bool = True) -> Any:
    """Declare a key. If `affects_weights` is set, a run cannot resume with a different value."""
    return field(metadata={"rule": rule, "affects_weights": affects_weights})


def section(section_type: type, optional: bool = False, affects_weights: bool = True) -> Any:
    """Declare a nested section."""
    return field(metadata={"section": section_type, "optional": optional, "affects_weights": affects_weights})


def parse_section(section_type: type, values: Mapping[str, Any], prefix: str = "") -> Any:
    """Validate `values` and build a `section_type`. `prefix` is the section's dotted key, for error messages."""
    remaining, parsed = dict(values), {}
    for item in filter(lambda item: item.metadata, fields(section_type)):
        key, value = prefix + item.name, remaining.pop(item.name, None)
        if (rule := item.metadata.get("rule")) and not rule.accepts(value):
            raise UserError(f"{key} must be {rule.description}, got {value!r}.")
        if nested_type := item.metadata.get("section"):
            value = None if item.metadata["optional"] and not value else parse_section(nested_type, value, f"{key}.")
        parsed[item.name] = value
    return section_type(**parsed, **({"extra_arguments": remaining} if remaining else {}))


def convert_to_dict(config: Any, only_affecting_weights: bool = False) -> dict[str, Any]:
    """Return the nested dictionary that `parse_section` reads."""
    values = {}
    for item in fields(config):
        if item.metadata and (item.metadata["affects_weights"] or not only_affecting_weights):
            value = getattr(config, item.name)
            values[item.name] = (
                convert_to_dict(value, only_affecting_weights) if dataclasses.is_dataclass(value) else value
            )
    return values | dict(getattr(config, "extra_arguments", {}))


def flatten_keys(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return `{dotted key: value}` for a nested dictionary."""
    flat = {}
    for key, value in values.items():
        flat.update(flatten_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat
