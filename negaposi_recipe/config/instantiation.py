"""Builds the objects that `_component_` keys name."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from negaposi_recipe.config.fields import convert_to_dict
from negaposi_recipe.config.loader import read_defaults
from negaposi_recipe.config.schema import ComponentConfig, LossConfig
from negaposi_recipe.utils.errors import UserError, get_first_line, suggest_nearest

# These constructors only store their arguments, so an exception in one is a config error.
_SELF_VALIDATING_KEYS = ("loss", "optimizer", "lr_scheduler", "metric_logger")


def import_object(path: str, key: str) -> Any:
    """Import the dotted `path` that the config key `key` names. As in torchtune, the working directory is searched."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"{key}: cannot import {path} ({get_first_line(error)}).") from None


def import_callable(path: str, key: str) -> Any:
    """Import a function, or import a class and instantiate it without arguments."""
    imported = import_object(path, key)
    return imported() if inspect.isclass(imported) else imported


def resolve_component(component: ComponentConfig, key: str) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the callable of the config section `key` and its keyword arguments, checked against its signature."""
    arguments = convert_to_dict(component)
    if isinstance(component, LossConfig):
        del arguments["kl"]
    factory = import_object(arguments.pop("_component_"), key)
    parameters = inspect.signature(factory).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        defaults = read_defaults().get(key) or {}
        for name in arguments.keys() - parameters.keys():
            if name in defaults and arguments[name] == defaults[name]:  # inherited from the default component
                del arguments[name]
                continue
            hint = suggest_nearest(f"{key}.{name}", (f"{key}.{known}" for known in parameters))
            raise UserError(f"Unknown key {key}.{name}. {hint}")
    return factory, arguments


def instantiate_component(component: ComponentConfig, key: str, *args: Any, **optional_arguments: Any) -> Any:
    """Build the component of the config section `key`.

    Args:
        component: The section.
        key: Its dotted key, for error messages.
        *args: Positional arguments.
        **optional_arguments: Passed only if the callable takes them and the config does not set them.
    """
    factory, arguments = resolve_component(component, key)
    signature = inspect.signature(factory)
    arguments = {name: value for name, value in optional_arguments.items() if name in signature.parameters} | arguments
    try:
        signature.bind(*args, **arguments)
        if key in _SELF_VALIDATING_KEYS:
            return factory(*args, **arguments)
    except (TypeError, ValueError, ImportError) as error:
        raise UserError(f"{key}: {get_first_line(error)}. Check its arguments, and that it is installed.") from None
    return factory(*args, **arguments)
