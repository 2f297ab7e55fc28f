"""The typed, frozen config. `configs/base.yaml` has the defaults and describes each key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from negaposi_recipe.config.fields import (
    AUTO_OR_BOOLEAN,
    BOOLEAN,
    NUMBER_MAP,
    STRING,
    STRING_LIST,
    STRING_MAP,
    Rule,
    allow_value,
    require_choice,
    require_integer,
    require_number,
    section,
    setting,
)

_COUNT, _OPTIONAL_COUNT = require_integer(1), allow_value(None, require_integer(1))


@dataclass(frozen=True, kw_only=True)
class ComponentConfig:
    """A torchtune-style component: the dotted path of a callable, and its keyword arguments."""

    _component_: str = setting(STRING)
    extra_arguments: Mapping[str, Any] = field(default_factory=dict)  # keys that have no field of their own


# Where a key names the data, the model or the batch, resuming compares a fingerprint instead of the value.
@dataclass(frozen=True, kw_only=True)
class DatasetConfig(ComponentConfig):
    source: str = setting(STRING, affects_weights=False)
    corruption: Any = setting()
    negatives: int = setting(_COUNT)
    history_turns: int | str | None = setting(allow_value("auto", _OPTIONAL_COUNT))
    split_seed: int | None = setting(allow_value(None, require_integer(0)), affects_weights=False)
    column_map: Mapping[str, str | None] | None = setting(allow_value(None, STRING_MAP), affects_weights=False)
    subset: str | None = setting(allow_value(None, STRING), affects_weights=False)
    splits: Mapping[str, str] | None = setting(allow_value(None, STRING_MAP), affects_weights=False)
    span_label_field: str | None = setting(allow_value(None, STRING), affects_weights=False)
    span_weights: Mapping[str, float] | None = setting(allow_value(None, NUMBER_MAP), affects_weights=False)
    prompt_format: str = setting(require_choice("auto", "raw", "chat"), affects_weights=False)
    rejected_format: str = setting(require_choice("auto", "text", "list"), affects_weights=False)
    marks: bool | str = setting(AUTO_OR_BOOLEAN, affects_weights=False)
    encoding: str = setting(STRING, affects_weights=False)
    on_invalid: str = setting(require_choice("error", "skip"), affects_weights=False)
    truncate_knowledge: bool = setting(BOOLEAN, affects_weights=False)


@dataclass(frozen=True, kw_only=True)
class MiningConfig:
    samples: int = setting(require_integer(0))
    every_n_steps: int = setting(_COUNT)
    temperature: float = setting(require_number())
    max_new_tokens: int = setting(_COUNT)
    checker: str = setting(STRING)


@dataclass(frozen=True, kw_only=True)
class LossConfig(ComponentConfig):
    posi: float = setting(require_number())
    nega: float = setting(require_number())
    error: float = setting(require_number())
    kept: float = setting(require_number())
    kl: float | str = setting(
        allow_value("auto", require_number())
    )  # applied by the recipe, not passed to the component


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(ComponentConfig):
    lr: float | str = setting(allow_value("auto", require_number()))


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    rank: int | None = setting(_OPTIONAL_COUNT)
    alpha: float | None = setting(allow_value(None, require_number()))
    quantize: bool = setting(BOOLEAN)
    train_stop_token: bool | str = setting(AUTO_OR_BOOLEAN)


@dataclass(frozen=True, kw_only=True)
class ValidationConfig:
    every_n_steps: int = setting(_COUNT)
    max_examples: int | None = setting(_OPTIONAL_COUNT)
    at_start: bool = setting(BOOLEAN)
    patience: int | None = setting(_OPTIONAL_COUNT)
    keep_best: bool = setting(BOOLEAN)

    @property
    def selects_weights(self) -> bool:
        """Whether the validation loss determines which weights are exported."""
        return bool(self.patience or self.keep_best)


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    splits: str = setting(require_choice("test", "valid"))
    max_examples: int | None = setting(allow_value(None, require_integer(0)))
    max_new_tokens: int = setting(_COUNT)
    precision: str = setting(require_choice("fp32", "bf16"))
    base_model: bool = setting(BOOLEAN)
    checkers: Sequence[str] = setting(STRING_LIST)


@dataclass(frozen=True, kw_only=True)
class Config:
    base_model: str = setting(STRING, affects_weights=False)
    backend: str = setting(require_choice("auto", "torchtune", "transformers"))
    chat_template: str | None = setting(allow_value(None, STRING), affects_weights=False)
    output_dir: str = setting(STRING, affects_weights=False)
    seed: int = setting(require_integer(0))
    dataset: DatasetConfig = section(DatasetConfig)
    data_version: int | str = setting(allow_value("auto", Rule(lambda value: value in (1, 2), "1 or 2")))
    max_seq_len: int | str = setting(allow_value("auto", require_integer(16)))
    mining: MiningConfig = section(MiningConfig)
    loss: LossConfig = section(LossConfig)
    teach_rejected: bool = setting(BOOLEAN, affects_weights=False)
    epochs: int = setting(_COUNT, affects_weights=False)
    max_steps: int | None = setting(_OPTIONAL_COUNT, affects_weights=False)
    batch_size: int = setting(_COUNT, affects_weights=False)
    gradient_accumulation_steps: int = setting(_COUNT, affects_weights=False)
    group_by_prefix: bool | str = setting(AUTO_OR_BOOLEAN)
    optimizer: OptimizerConfig = section(OptimizerConfig)
    lr_scheduler: ComponentConfig | None = section(ComponentConfig, optional=True)
    clip_grad_norm: float | None = setting(allow_value(None, require_number()))
    dropout: float | None = setting(allow_value(None, require_number(below=1)))
    lora: LoraConfig = section(LoraConfig)
    device: str = setting(STRING, affects_weights=False)
    precision: str = setting(require_choice("auto", "fp32", "bf16"))
    parallel: str = setting(require_choice("ddp", "fsdp"), affects_weights=False)
    tokens_per_pass: int = setting(_COUNT, affects_weights=False)
    enable_activation_checkpointing: bool = setting(BOOLEAN, affects_weights=False)
    cuda_graphs: bool | str = setting(AUTO_OR_BOOLEAN, affects_weights=False)
    compile: bool | str = setting(AUTO_OR_BOOLEAN, affects_weights=False)
    dataloader_workers: int | str = setting(allow_value("auto", require_integer(0)), affects_weights=False)
    save_every_n_steps: int | None = setting(_OPTIONAL_COUNT, affects_weights=False)
    keep_checkpoints: int = setting(_COUNT, affects_weights=False)
    metric_logger: ComponentConfig | None = section(ComponentConfig, optional=True, affects_weights=False)
    validation: ValidationConfig = section(ValidationConfig, affects_weights=False)
    eval: EvalConfig = section(EvalConfig, affects_weights=False)
    spacy_model: str = setting(STRING, affects_weights=False)
    wordnet: str | None = setting(allow_value(None, STRING), affects_weights=False)
    model: ComponentConfig = section(ComponentConfig)
    checkpointer: ComponentConfig = section(ComponentConfig)


COMPONENT_KEYS = tuple(f.name for f in fields(Config) if issubclass(f.metadata.get("section", object), ComponentConfig))


def resolve_data_version(config: Config) -> int:
    return 2 if isinstance(config.data_version, str) else config.data_version
