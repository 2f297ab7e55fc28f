"""Training steps to time. All use the same triplets, model, precision, dropout, clipping and fused AdamW."""

import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer
lazy import trl
lazy from datasets import Dataset
lazy from peft import LoraConfig, get_peft_model
lazy from transformers import TrainingArguments

from benchmarks.paired import Stepper
from negaposi_recipe.config.schema import Config
from negaposi_recipe.distributed import DistributedContext
from negaposi_recipe.loss import NegaPosiLoss
from negaposi_recipe.models.backends import read_model_config
from negaposi_recipe.training.engine import Engine
from negaposi_recipe.types import Triplet
from negaposi_recipe.utils.device import move_to_device, resolve_device
from tests.support.reference import compute_three_pass_loss, compute_unlikelihood, pad_triplets
lazy from negaposi_recipe.integrations.transformers_trainer import NegaPosiTrainer


def build_negaposi(config: Config, model_directory: Path, compile: bool = False, backend: str | None = None) -> Stepper:
    config = dataclasses.replace(config, compile=compile, backend=backend or config.backend)
    engine = Engine(config, model_directory, DistributedContext(resolve_device(config.device)), total_steps=1)
    return Stepper(engine.collate, lambda batch: engine.train_step(batch, 1))


def _load_transformers(config: Config, model_directory: Path, **settings: Any) -> Any:
    dtype = torch.bfloat16 if config.lora.rank and config.precision == "bf16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=dtype, **settings)
    if config.lora.rank:
        adapters = LoraConfig(r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules="all-linear")
        model = get_peft_model(model, adapters).get_base_model()
        for module in model.modules():
            module.cast_input_dtype_enabled = False  # autocast would undo peft's cast of each input to fp32
    return model.to(resolve_device(config.device)).train()


def _build_stepper(
    config: Config,
    model: Any,
    collate: Callable[..., Any],
    compute_loss: Callable[[Any], Tensor],
    microbatch_size: int | None = None,
) -> Stepper:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, config.optimizer.lr, fused=True)

    def collate_step(triplets: list[Triplet]) -> tuple[list[Any], int]:
        size = microbatch_size or len(triplets)
        microbatches = [collate(triplets[start : start + size]) for start in range(0, len(triplets), size)]
        return microbatches, sum(len(triplet.positive) for triplet in triplets)

    def run_step(inputs: tuple[list[Any], int]) -> None:
        microbatches, token_count = inputs
        for microbatch in microbatches:
            with torch.autocast(model.device.type, torch.bfloat16, enabled=config.precision == "bf16"):
                loss = compute_loss(microbatch) / token_count
            loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, config.clip_grad_norm)
        optimizer.step()
        optimizer.zero_grad()

    return Stepper(collate_step, run_step)


def build_negaposi_trainer(config: Config, model_directory: Path) -> Stepper:
    """Use the trainer's own collator and loss, on the tuned loop's peft model."""
    model = _load_transformers(config, model_directory)
    arguments = TrainingArguments(
        tempfile.gettempdir(), use_cpu=model.device.type == "cpu", bf16=config.precision == "bf16"
    )
    loss = NegaPosiLoss(config.loss.posi, config.loss.nega, config.loss.error, config.loss.kept)
    trainer = NegaPosiTrainer(
        model, arguments, processing_class=AutoTokenizer.from_pretrained(model_directory), loss=loss
    )
    return _build_stepper(config, model, trainer.data_collator, lambda inputs: trainer.compute_loss(model, inputs))


def collate_one_pass(triplets: list[Triplet], loss: Any) -> tuple[Tensor, ...]:
    """Return padded inputs, the flat indices and labels of reply tokens, and the weights of log p and log(1 - p)."""
    rows = pad_triplets(triplets)
    is_reply, is_positive = rows.labels != -100, torch.arange(len(rows.inputs))[:, None] < len(triplets)
    likelihood = torch.where(is_positive, loss.posi, torch.where(rows.errors, loss.error, loss.nega * loss.kept))
    weights = ((rows.weights * weight)[is_reply] for weight in (likelihood, loss.nega * rows.errors))
    return rows.inputs, is_reply.flatten().nonzero()[:, 0], rows.labels[is_reply], *weights


def compute_one_pass_loss(model: Any, inputs: Tensor, indices: Tensor, labels: Tensor, *weights: Tensor) -> Tensor:
    """The tuned loop's loss: one padded pass over y+ and y-, with logits for the replies only and no host sync."""
    hidden = model.base_model(inputs, use_cache=False).last_hidden_state.flatten(0, 1).index_select(0, indices)
    nll = cross_entropy(model.lm_head(hidden), labels, reduction="none")
    return (weights[0] * nll + weights[1] * compute_unlikelihood(-nll)).sum()


def build_tuned_loop(
    config: Config, model_directory: Path, compile: bool = False, microbatch_size: int | None = None
) -> Stepper:
    """Use GPT-2's GELU as one kernel and, on the CPU, eager attention. Neither changes the result."""
    settings = (
        {"activation_function": "gelu_pytorch_tanh"} if read_model_config(model_directory).model_type == "gpt2" else {}
    )
    if resolve_device(config.device).type == "cpu":
        settings["attn_implementation"] = "eager"
    model = _load_transformers(config, model_directory, **settings)
    compute = torch.compile(compute_one_pass_loss, dynamic=True) if compile else compute_one_pass_loss

    def collate(triplets: list[Triplet]) -> list[Tensor]:
        return [x.pin_memory() if model.device.type == "cuda" else x for x in collate_one_pass(triplets, config.loss)]

    return _build_stepper(
        config, model, collate, lambda batch: compute(model, *move_to_device(batch, model.device)), microbatch_size
    )


def build_plain_loop(config: Config, model_directory: Path) -> Stepper:
    model = _load_transformers(config, model_directory)
    return _build_stepper(config, model, list, lambda triplets: compute_three_pass_loss(model, triplets, config.loss))


def _build_trl(
    config: Config, model_directory: Path, kind: str, build_rows: Callable[[list[Triplet]], list[Any]], **arguments: Any
) -> Stepper:
    """Use the trainer's own collator and loss on the same tokens, without its default activation checkpointing."""
    options = getattr(trl, f"{kind}Config")(
        tempfile.gettempdir(),
        use_cpu=resolve_device(config.device).type == "cpu",
        bf16=config.precision == "bf16",
        gradient_checkpointing=False,
        report_to=[],
    )
    row = {"prompt": "a", "completion": " b"} if kind == "SFT" else {"prompt": "a", "chosen": " b", "rejected": " c"}
    model = _load_transformers(config, model_directory)
    trainer = getattr(trl, f"{kind}Trainer")(model, args=options, train_dataset=Dataset.from_list([row]), **arguments)
    return _build_stepper(
        config,
        trainer.model,
        lambda triplets: trainer.data_collator(build_rows(triplets)),
        lambda inputs: trainer.compute_loss(trainer.model, trainer._prepare_inputs(inputs)),
    )


def merge_conversations(triplets: list[Triplet]) -> list[dict[str, list[int]]]:
    """Return one sequence per conversation, with a label for every reply."""
    rows: list[dict[str, list[int]]] = []
    for triplet in sorted(triplets, key=lambda triplet: -len(triplet.prompt.tokens)):
        start, tokens = len(triplet.prompt.tokens), triplet.prompt.tokens + triplet.positive
        row = next((row for row in rows if row["input_ids"][: len(tokens) - 1] == tokens[:-1]), None)
        if row is None:
            rows.append(row := {"input_ids": tokens, "labels": [-100] * len(tokens)})
        row["labels"][start : len(tokens)] = triplet.positive
    return rows


def build_trl_sft(config: Config, model_directory: Path) -> Stepper:
    return _build_trl(config, model_directory, "SFT", merge_conversations)


def build_trl_dpo(config: Config, model_directory: Path) -> Stepper:
    def build_rows(triplets: list[Triplet]) -> list[dict[str, list[int]]]:
        return [
            {
                "prompt_ids": t.prompt.tokens,
                "chosen_ids": t.positive,
                "rejected_ids": t.negatives[0].tokens if t.negatives else t.positive,
            }
            for t in triplets
        ]

    return _build_trl(
        config, model_directory, "DPO", build_rows, ref_model=_load_transformers(config, model_directory).eval()
    )
