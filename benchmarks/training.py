"""The training step, on real batches."""

import dataclasses
import functools
import itertools
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.implementations import (
    build_negaposi,
    build_negaposi_trainer,
    build_plain_loop,
    build_trl_dpo,
    build_trl_sft,
    build_tuned_loop,
    merge_conversations,
)
from benchmarks.measure import Result
from benchmarks.paired import Implementation, Round, run_paired_benchmark
from negaposi_recipe.config.loader import load_config
from negaposi_recipe.config.schema import Config
from negaposi_recipe.data.builder import build_dataset
from negaposi_recipe.data.prefix_tree import DEFAULT_FORMAT
from negaposi_recipe.data.triplets import TripletDataset
from negaposi_recipe.distributed import DistributedContext
from negaposi_recipe.models.hub import model_folder
from negaposi_recipe.training.defaults import resolve_defaults
from negaposi_recipe.training.sampler import DistributedBatchSampler, group_by_prefix
from negaposi_recipe.training.step_batch import StepCollator
from negaposi_recipe.types import Triplet, build_history
from negaposi_recipe.utils.device import resolve_device
from negaposi_recipe.utils.filesystem import write_jsonl

TUNED = "Tuned transformers loop"
GPU_STEPS_PER_ROUND = 20


class Workload(NamedTuple):
    config: Config
    model_directory: Path
    dataset: TripletDataset

    @property
    def is_cuda(self) -> bool:
        return resolve_device(self.config.device).type == "cuda"


def load_workload(options: Namespace, name: str, *overrides: str) -> Workload:
    config = load_config(name, [*options.overrides, *overrides])
    directory = model_folder(config.base_model)
    config = resolve_defaults(config, directory, resolve_device(config.device))
    return Workload(config, directory, build_dataset(config, directory))


def sample_rounds(options: Namespace, workload: Workload, batch_size: int) -> list[Round]:
    rng, dataset, step_count = Random(options.seed), workload.dataset, GPU_STEPS_PER_ROUND if workload.is_cuda else 1
    return [
        [[dataset[i] for i in rng.sample(range(len(dataset)), batch_size)] for _ in range(step_count)]
        for _ in range(options.rounds)
    ]


def sample_long_rounds(options: Namespace, workload: Workload, batch_size: int, lengths: range) -> list[Round]:
    """Concatenate real turns until a prompt has one of `lengths`."""
    rng, dataset = Random(options.seed), workload.dataset

    def sample_triplet() -> Triplet:
        index = rng.randrange(150, len(dataset))
        history = build_history([example.response for example in dataset.examples[index - 150 : index]])
        triplet = dataclasses.replace(dataset, examples=[dataset.examples[index]._replace(history=history)])[0]
        return triplet._replace(prompt=triplet.prompt._replace(tokens=triplet.prompt.tokens[-rng.choice(lengths) :]))

    return [
        [[sample_triplet() for _ in range(batch_size)] for _ in range(3 if workload.is_cuda else 1)]
        for _ in range(options.rounds)
    ]


def compare_steps(
    name: str, workload: Workload, rounds: list[Round], peers: dict[str, Implementation], memory: bool = False
) -> Iterator[Result]:
    """On a GPU, time all peers together, with and without `compile`. On the CPU, memory allows one peer at a time."""
    variants: dict[str, Implementation] = {name: build_negaposi}
    if workload.is_cuda:
        variants[f"{name}, compile=true"] = functools.partial(build_negaposi, compile=True)
    for names in [list(peers)] if workload.is_cuda else [[peer] for peer in peers]:
        implementations = variants | {peer: peers[peer] for peer in names}
        timings = dict(
            zip(
                implementations,
                run_paired_benchmark(list(implementations.values()), *workload[:2], rounds),
                strict=True,
            )
        )
        for variant, peer in itertools.product(variants, names):
            yield Result(variant, peer, *([1000 * s for s in timings[key].seconds] for key in (variant, peer)), "ms")
        if memory and TUNED in names:
            yield Result("Its peak memory", TUNED, [timings[name].memory_gib], [timings[TUNED].memory_gib], "GiB")


def list_tuned_loops(workload: Workload, microbatch_size: int | None = None) -> dict[str, Implementation]:
    eager = functools.partial(build_tuned_loop, microbatch_size=microbatch_size)
    return {TUNED: eager} | ({f"{TUNED}, compiled": functools.partial(eager, compile=True)} if workload.is_cuda else {})


def benchmark_step(options: Namespace) -> Iterator[Result]:
    workload = load_workload(options, "ours")
    peers = list_tuned_loops(workload)
    if not options.quick:
        peers |= {
            "Plain three-pass loop": build_plain_loop,
            "TRL's SFTTrainer, y+ only": build_trl_sft,
            "TRL's DPOTrainer": build_trl_dpo,
        }
    name = f"Step, GPT-2, batch 16, {workload.config.precision}"
    yield from compare_steps(name, workload, sample_rounds(options, workload, 16), peers, memory=True)


def benchmark_dpo(options: Namespace) -> Iterator[Result]:
    """Both sides run a reference model, and no dropout."""
    workload = load_workload(options, "dpo")
    rounds = sample_rounds(options, workload, 16)
    yield from compare_steps("Step of dpo, GPT-2, batch 16", workload, rounds, {"TRL's DPOTrainer": build_trl_dpo})


def benchmark_long_prompts(options: Namespace) -> Iterator[Result]:
    """The peer takes one example per microbatch, so it has almost no padding."""
    workload = load_workload(options, "ours", "dataset.negatives=4", "dataset.history_turns=null")
    rounds = sample_long_rounds(options, workload, 2, range(500, 900))
    yield from compare_steps(
        "Step, 2 prompts of 500 to 900 tokens, 4 negatives each", workload, rounds, list_tuned_loops(workload, 1)
    )


def benchmark_batch_sizes(options: Namespace) -> Iterator[Result]:
    workload = load_workload(options, "ours")
    for size in 1, 64:
        yield from compare_steps(
            f"Step, batch {size}", workload, sample_rounds(options, workload, size), list_tuned_loops(workload, 16)
        )


def benchmark_lora(options: Namespace) -> Iterator[Result]:
    """On the CPU, the tuned loop takes two microbatches, which pad less and need less memory."""
    workload = load_workload(options, "smollm2_135m")
    rounds, name = sample_rounds(options, workload, 16), "Step, SmolLM2 135M, LoRA, batch 16"
    on_transformers = functools.partial(build_negaposi, backend="transformers")
    tuned_loop = functools.partial(build_tuned_loop, microbatch_size=None if workload.is_cuda else 8)
    for variant, peer, implementations in (
        ("transformers backend", "The torchtune backend", [on_transformers, build_negaposi]),
        ("NegaPosiTrainer", f"{TUNED} with peft", [build_negaposi_trainer, tuned_loop]),
    ):
        timings = run_paired_benchmark(implementations, *workload[:2], rounds)
        yield Result(f"{name}, {variant}", peer, timings[0].seconds, timings[1].seconds)


def benchmark_llama(options: Namespace) -> Iterator[Result]:
    """Llama 3.2 1B's shape with random weights. The peer's microbatches hold about 5,000 tokens."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
    model_config = LlamaConfig(**sizes, num_key_value_heads=8, vocab_size=128256, tie_word_embeddings=True)
    with tempfile.TemporaryDirectory() as directory:
        with resolve_device("cuda"):
            AutoModelForCausalLM.from_config(model_config, dtype=torch.bfloat16).save_pretrained(directory)
        AutoTokenizer.from_pretrained(model_folder("openai-community/gpt2", weights=False)).save_pretrained(directory)
        workload = load_workload(options, "llama3_2_1b_lora", f"base_model={directory}", "dataset.history_turns=null")
        for negative_count, microbatch_size in (1, 4), (4, 1):
            workload = workload._replace(dataset=dataclasses.replace(workload.dataset, negative_count=negative_count))
            name = f"Step, 1B Llama, LoRA, 4 prompts of 500 to 1,100 tokens, negatives each: {negative_count}"
            rounds = sample_long_rounds(options, workload, 4, range(500, 1100))
            yield from compare_steps(name, workload, rounds, list_tuned_loops(workload, microbatch_size))


def benchmark_conversations(options: Namespace) -> Iterator[Result]:
    """An epoch of `sft` on conversations of eight replies, made of consecutive turns of the corpus."""
    source = load_workload(options, "sft")
    rng, examples = Random(options.seed), source.dataset.examples
    starts = rng.sample(range(len(examples) - 16), 2 * options.rounds * (GPU_STEPS_PER_ROUND if source.is_cuda else 2))
    conversations = [
        [{"role": ("user", "assistant")[i % 2], "content": examples[start + i].response} for i in range(16)]
        for start in starts
    ]
    with tempfile.TemporaryDirectory() as directory:
        write_jsonl(Path(directory, "train.jsonl"), ({"messages": messages} for messages in conversations))
        workload = load_workload(options, "sft", f"dataset.source={directory}")
    dataset, context = workload.dataset, DistributedContext(torch.device("cpu"))
    sampler = DistributedBatchSampler(
        group_by_prefix(dataset.examples), options.seed, workload.config.batch_size, context
    )
    batches = [[dataset[i] for i in sampler.get_indices(step)] for step in range(sampler.steps_per_epoch)]
    name, peer = f"An epoch of sft on {len(starts)} conversations of 8 replies", "TRL's SFTTrainer, one sequence each"
    yield from compare_steps(
        f"{name}, per step",
        workload,
        [batches[i :: options.rounds] for i in range(options.rounds)],
        {peer: build_trl_sft},
    )
    node_count = sum(
        StepCollator(DEFAULT_FORMAT, workload.config.tokens_per_pass)(batch).counts.nodes for batch in batches
    )
    peer_count = sum(len(row["input_ids"]) for batch in batches for row in merge_conversations(batch))
    yield Result("Its tokens, without padding", peer, [node_count], [peer_count], "tokens")
