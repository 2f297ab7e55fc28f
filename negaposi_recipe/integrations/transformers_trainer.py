"""A transformers `Trainer` on packed trees."""

import copy
import functools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from negaposi_recipe.data.builder import describe_corpus
from negaposi_recipe.data.flat_batch import unflatten_batch
from negaposi_recipe.data.options import ReadOptions
from negaposi_recipe.data.prefix_tree import get_batch_format
from negaposi_recipe.data.preparation import prepare_corpus
from negaposi_recipe.data.readers.arrow import list_python_rows
from negaposi_recipe.data.sources import read_corpus
from negaposi_recipe.data.tokenizer import ChatTokenizer
from negaposi_recipe.data.triplets import TripletDataset
from negaposi_recipe.group_loss import DivergenceContrastLoss
from negaposi_recipe.models.backends import DEFAULT_MAX_SEQ_LEN
from negaposi_recipe.models.probe import select_model_mode
from negaposi_recipe.models.reference import compute_reference_head
from negaposi_recipe.models.transformers_backbone import TransformersBackbone
from negaposi_recipe.objectives import TERM_NAMES, resolve_kl, wrap_loss
from negaposi_recipe.ops.terms import compute_terms
from negaposi_recipe.training.step_batch import StepBatch, StepCollator, StepCounts, summarize_terms
from negaposi_recipe.types import Triplet
from negaposi_recipe.utils.device import move_to_device
from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.logging import log_info


@dataclass(frozen=True)
class _Inputs:
    """Hides a batch from accelerate, which would rebuild its nested tuples."""

    batch: StepBatch


class NegaPosiTrainer(Trainer):
    """Trains a transformers or peft causal LM with the collator, tree attention and chunked head of the recipe.

    Each per-device batch is one prefix tree. The loss is divided by the good-reply tokens of the whole optimizer step,
    over all accumulation steps and processes. Logs gain the terms of `log.jsonl`.

    Args:
        model: A causal LM, with or without peft adapters.
        args: `TrainingArguments`.
        train_dataset: A list of records or a `datasets.Dataset`, in any record shape.
        eval_dataset: The same, or a mapping from names to those.
        processing_class: The model's tokenizer.
        loss: Defaults to `DivergenceContrastLoss()`, the loss of `suppress`.
        max_seq_len: The token limit of a prompt plus its reply. Defaults to the model's context, up to 4,096.
        dataset_options: The `dataset.*` keys for reading records, such as `{"column_map": {"chosen": "good"}}`.
        **kwargs: Other arguments of `Trainer`.
    """

    def __init__(
        self,
        model: Any,
        args: Any = None,
        *,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any,
        loss: nn.Module | None = None,
        max_seq_len: int | None = None,
        dataset_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        loss = loss or DivergenceContrastLoss()
        self.objective, self._read_options = (
            wrap_loss(loss, resolve_kl(getattr(loss, "kl", 0), loss, [])),
            ReadOptions(**dataset_options or {}),
        )
        self.backbone = TransformersBackbone(model)
        context_length = getattr(self.backbone.text_config, "max_position_embeddings", None) or DEFAULT_MAX_SEQ_LEN
        self.chat_tokenizer = ChatTokenizer(
            getattr(processing_class, "tokenizer", processing_class),
            max_seq_len or min(context_length, DEFAULT_MAX_SEQ_LEN),
        )
        if train_dataset is not None:
            train_dataset = self._build_dataset(train_dataset, "train")
            self.chat_tokenizer = train_dataset.tokenizer
            self.objective = wrap_loss(loss, resolve_kl(getattr(loss, "kl", 0), loss, train_dataset.examples))
        processing_class = copy.copy(processing_class)  # it is saved with the model
        processing_class.chat_template = self.chat_tokenizer.get_export_template()
        super().__init__(
            model,
            args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            **kwargs,
        )
        if self.args.n_gpu > 1:
            raise UserError(
                "NegaPosiTrainer needs one process per GPU. Use `accelerate launch` or CUDA_VISIBLE_DEVICES."
            )
        select_model_mode(self.backbone, self.chat_tokenizer.max_seq_len)
        dtype = (
            torch.bfloat16
            if self.args.bf16
            else torch.float16
            if self.args.fp16
            else self.backbone.lm_head_weight.dtype
        )
        collate = StepCollator(
            get_batch_format(self.backbone, dtype), sys.maxsize, select_groups=self.objective.select_groups
        )
        self.data_collator = functools.partial(_collate_inputs, collate)
        self.model_accepts_loss_kwargs = True  # `compute_loss` divides by the step's token count itself
        needs_copy = self.objective.uses_reference and not hasattr(model, "peft_config")
        self._reference = copy.deepcopy(self.backbone).requires_grad_(False) if needs_copy else self.backbone
        self._group_scale = 1.0
        self._totals: dict[str, Tensor] = {}

    def _build_dataset(self, records: Any, name: str) -> TripletDataset:
        corpus, tokenizer = (
            read_corpus(name, {name: list_python_rows(records, f"{name}_dataset")}, self._read_options),
            self.chat_tokenizer,
        )
        if name == "train":
            tokenizer = tokenizer.with_format_of(corpus.splits[name], None)
        corpus = prepare_corpus(corpus, tokenizer, prompt_format=self._read_options.prompt_format)
        dataset = TripletDataset(tokenizer, corpus, corpus.splits[name])
        if name == "train":
            dataset = dataset if self.objective.requirements.negatives else dataset.without_negatives()
            log_info(describe_corpus(dataset.corpus))
        return dataset

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        records = (
            self.eval_dataset
            if eval_dataset is None
            else self.eval_dataset[eval_dataset]
            if isinstance(eval_dataset, str)
            else eval_dataset
        )
        self._eval_dataloaders: dict[str, Any] = {}  # `Trainer` would cache every dataset object under one key
        return super().get_eval_dataloader(self._build_dataset(records, "eval"))

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor]:
        batches = list(islice(epoch_iterator, num_batches))
        counts = torch.tensor(
            [[c.reply_tokens, c.pairs] for c in (item["inputs"].batch.counts for item in batches)], device=device
        )
        token_count, pair_count = self.accelerator.reduce(counts.float().view(-1, 2).sum(0), "sum").clamp(min=1)
        self._group_scale = self.objective.get_group_scale(token_count, pair_count)
        return batches, token_count

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with self.backbone.select_attention():  # gradient checkpointing runs layers again in the backward pass
            return super().training_step(*args, **kwargs)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        ((spec, buffer),), counts, _ = inputs["inputs"].batch
        batch = unflatten_batch(spec, move_to_device(torch.from_numpy(buffer), self.args.device))
        scale = (
            self._group_scale if model.training else self.objective.get_group_scale(counts.reply_tokens, counts.pairs)
        )
        with self.accelerator.autocast():
            extra = self.objective.build_extra_terms(
                batch, functools.partial(compute_reference_head, self._reference), scale
            )
        terms = self.backbone.apply_head(
            batch, lambda head: compute_terms(head, batch, self.objective.loss, extra), model
        )
        mode, totals = (
            "train" if model.training else "eval",
            torch.cat([terms.detach(), move_to_device(torch.tensor(counts), terms.device)]),
        )
        self._totals[mode] = totals + self._totals.get(mode, 0)
        if num_items_in_batch is None:
            return terms[0] / (counts.reply_tokens or 1)
        return terms[0] * (self.accelerator.num_processes / num_items_in_batch)  # cancels the averaging over processes

    @torch.no_grad()
    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None, None]:
        return self.compute_loss(model, inputs), None, None

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        output.metrics.update({f"{metric_key_prefix}_{key}": value for key, value in self._pop_metrics("eval").items()})
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        super().log(self._pop_metrics("train") | logs if "loss" in logs else logs, *args, **kwargs)

    def _pop_metrics(self, mode: str) -> dict[str, float]:
        """Return the metrics of all processes since the last call."""
        if mode not in self._totals:
            return {}
        values, size = self.accelerator.reduce(self._totals.pop(mode), "sum").tolist(), len(TERM_NAMES)
        metrics = summarize_terms(values[:size], StepCounts(*values[size:]), validation=mode == "eval")
        return {key: value for key, value in metrics.items() if value is not None}


def _collate_inputs(collate: StepCollator, triplets: list[Triplet]) -> dict[str, _Inputs]:
    batch = collate(triplets)
    return {"inputs": _Inputs(batch._replace(microbatches=batch.microbatches or [collate.build_filler()]))}
