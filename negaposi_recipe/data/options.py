"""The `dataset.*` keys that determine how a source is read."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

from negaposi_recipe.config.schema import Config, resolve_data_version


@dataclass(frozen=True)
class ReadOptions:
    column_map: Mapping[str, str | None] | None = None
    subset: str | None = None
    splits: Mapping[str, str] | None = None
    span_label_field: str | None = None
    span_weights: Mapping[str, float] | None = None
    prompt_format: str = "auto"
    rejected_format: str = "auto"
    marks: bool | str = "auto"
    encoding: str = "utf-8"
    on_invalid: str = "error"
    data_version: int = 2

    @classmethod
    def from_config(cls, config: Config) -> Self:
        values = {item.name: getattr(config.dataset, item.name) for item in fields(cls) if item.name != "data_version"}
        return cls(**values, data_version=resolve_data_version(config))


DEFAULT_OPTIONS = ReadOptions()
