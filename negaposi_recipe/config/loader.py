"""Loads a YAML config over its parents and applies `key=value` overrides. Only this module uses OmegaConf."""

import functools
from collections.abc import Sequence
from dataclasses import fields
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from negaposi_recipe.config.fields import STRING, Rule, convert_to_dict, flatten_keys, parse_section
from negaposi_recipe.config.schema import COMPONENT_KEYS, Config
from negaposi_recipe.utils.errors import UserError, get_first_line, suggest_nearest
from negaposi_recipe.utils.filesystem import read_text


def list_shipped_configs() -> dict[str, Path]:
    directory = Path(str(resources.files("negaposi_recipe.configs")))
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


@functools.cache
def read_defaults() -> dict[str, Any]:
    """Return the values of `base.yaml`, which callers must not modify."""
    return read_config_layer(list_shipped_configs()["base"])


def load_config(name: str, overrides: Sequence[str] = ()) -> Config:
    """Return the validated config for a shipped name or a path. Components are not imported."""
    return parse_section(Config, merge_config(name, overrides))


def merge_config(name: str, overrides: Sequence[str] = (), resolve: bool = True) -> dict[str, Any]:
    """Return the merged values, unvalidated. If `resolve` is set, `${...}` interpolations are evaluated."""
    path, defaults = _find_config(name), read_defaults()
    merged: Any = {**defaults, "output_dir": f"runs/{path.stem}"}
    try:
        for layer in [*_read_layers(path), *map(_parse_override, overrides)]:
            merged = OmegaConf.to_container(OmegaConf.merge(merged, _check_layer(layer, defaults)))
        merged = OmegaConf.to_container(OmegaConf.create(merged), resolve=resolve)
    except OmegaConfBaseException as error:
        raise UserError(f"{name}: {get_first_line(error)}") from None
    return merged


def convert_to_omegaconf(config: Config) -> Any:
    """Return `config` in the form that torchtune's metric loggers take."""
    return OmegaConf.create(convert_to_dict(config))


def format_yaml(values: dict[str, Any]) -> str:
    return OmegaConf.to_yaml(values)


def _find_config(name: str, directory: Path = Path()) -> Path:
    if name in (shipped := list_shipped_configs()):
        return shipped[name]
    if (path := directory / Path(name).expanduser()).is_file():
        return path
    raise UserError(f"{name} is neither a file nor a config in `negaposi ls`. {suggest_nearest(name, shipped)}")


def read_config_layer(path: Path) -> dict[str, Any]:
    try:
        yaml.compose(text := read_text(path))  # PyYAML's syntax errors have a line number
        layer: Any = OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: not valid YAML ({error.problem}).") from None
    except yaml.YAMLError, OmegaConfBaseException, AssertionError:
        layer = None
    if not isinstance(layer, dict) or not layer:
        raise UserError(f"{path}: expected a YAML mapping of `key: value`. `negaposi cp ours FILE` writes one.")
    return layer


def _read_layers(path: Path, descendants: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    if path.resolve() in descendants:
        raise UserError(f"{path} extends itself.")
    layer = read_config_layer(path)
    if (parent := layer.pop("extends", None)) is None:
        return [layer]
    return [*_read_layers(_find_config(str(parent), path.parent), (*descendants, path.resolve())), layer]


def _parse_override(argument: str) -> dict[str, Any]:
    key, equals, value = argument.partition("=")
    if not equals or key.startswith("-"):
        raise UserError(f"Overrides must be key=value, with no spaces or dashes, got {argument}.")
    if value == "None":  # torchtune's spelling
        value = "null"
    elif _get_rule(key) is STRING:  # output_dir=2024 is a path, not a number
        value = yaml.safe_dump(value)
    try:
        layer: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"{key}={value}"]))
    except yaml.YAMLError:
        raise UserError(f"Cannot parse the value of {argument}. Check its brackets and quotes.") from None
    return layer


def _get_rule(key: str) -> Rule | None:
    metadata: Any = {"section": Config}
    for name in key.split("."):
        candidates = fields(metadata["section"]) if "section" in metadata else ()
        metadata = next((item.metadata for item in candidates if item.name == name), {})
    return metadata.get("rule")


def _check_layer(layer: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Reject unknown keys, and expand torchtune's short form `optimizer=torch.optim.SGD`."""
    known_keys = flatten_keys(defaults)
    for key in flatten_keys({key: value for key, value in layer.items() if key not in COMPONENT_KEYS}):
        if key not in known_keys:
            raise UserError(f"Unknown key {key}. {suggest_nearest(key, known_keys)}")
    for key in layer.keys() & COMPONENT_KEYS:
        if isinstance(layer[key], str):
            layer[key] = {"_component_": layer[key]}
        if not isinstance(layer[key], dict) and (layer[key] is not None or defaults[key] is not None):
            raise UserError(
                f"{key} must be a mapping, got {layer[key]!r}. Set a key in it, as in {key}._component_=NAME."
            )
    return layer
