"""Generation and scoring, with the model and the replies of a finished OpenDialKG run."""

import warnings
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.measure import Result, measure_seconds, run_in_subprocess
from benchmarks.training import load_workload
from negaposi_recipe.config.schema import Config
from negaposi_recipe.generation.fallback import build_generator
from negaposi_recipe.generation.requests import GenerationRequest
from negaposi_recipe.metrics.rows import Row, read_rows
from negaposi_recipe.metrics.scorer import Scorer
from negaposi_recipe.models.loading import load_for_generation
from negaposi_recipe.nlp import resources
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.utils.device import configure_allocator, resolve_device

BATCH_SIZES = (16, 32, 64, 128)


def read_test_rows(run: Path) -> list[Row]:
    directory = RunDirectory(run)
    return [row for split in directory.get_scored_splits() for row in read_rows(directory.get_generations_path(split))]


def benchmark_generation(options: Namespace) -> Iterator[Result]:
    """Use blocks from across the prompts sorted by length, so that the peer's batches are those of a whole run."""
    run = RunDirectory(options.run)
    prompts = sorted(
        AutoTokenizer.from_pretrained(run.model_directory)([row.prompt for row in read_test_rows(options.run)])[
            "input_ids"
        ],
        key=len,
    )
    config = run.read_config(options.overrides)
    sizes = [size * (16 if resolve_device(config.device).type == "cuda" else 1) for size in BATCH_SIZES]
    blocks = [prompts[start : start + sizes[-1]] for start in range(0, len(prompts), sizes[-1])]
    count = min(options.blocks, len(blocks))
    selected = [prompt for i in range(count) for prompt in blocks[(2 * i + 1) * len(blocks) // (2 * count)]]
    yield _compare_generation("GPT-2", config, run.model_directory, selected, sizes)


def benchmark_transformers_generation(options: Namespace) -> Iterator[Result]:
    workload = load_workload(options, "smollm2_135m", "backend=transformers", "eval.max_new_tokens=48")
    examples = Random(options.seed).sample(workload.dataset.corpus.get_evaluation_splits("valid")["valid"], 64)
    prompts = sorted((workload.dataset.tokenizer.encode_prompt(example, 1).tokens for example in examples), key=len)
    yield _compare_generation("SmolLM2 135M, transformers backend", *workload[:2], prompts, [32, 64])


def _compare_generation(
    name: str, config: Config, directory: Path, prompts: list[list[int]], batch_sizes: list[int]
) -> Result:
    """Time greedy generation against `generate` on the sorted `prompts`, at the fastest of `batch_sizes`."""
    configure_allocator()
    device, limit = resolve_device(config.device), config.eval.max_new_tokens
    tokenizer = AutoTokenizer.from_pretrained(directory, padding_side="left")
    tokenizer.pad_token, end = tokenizer.eos_token, tokenizer.eos_token_id
    peer = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32).to(device)
    model = load_for_generation(config, directory, device)

    def run_peer(some: list[list[int]], size: int, replies: list[list[int]]) -> None:
        for start in range(0, len(some), size):
            batch = tokenizer.pad({"input_ids": some[start : start + size]}, return_tensors="pt").to(device)
            with torch.inference_mode():
                output = peer.generate(**batch, max_new_tokens=limit, do_sample=False, pad_token_id=end)
            replies += [
                [token for token in row if token != end] for row in output[:, batch["input_ids"].shape[1] :].tolist()
            ]

    middle = (
        prompts[(len(prompts) - batch_sizes[-1]) // 2 :][: batch_sizes[-1]]
        if len(prompts) > batch_sizes[-1]
        else prompts
    )
    best_size, times, peer_times = (
        min(batch_sizes, key=lambda size: measure_seconds(run_peer, middle, size, [])),
        [],
        [],
    )
    for _ in range(2):  # each round captures its own CUDA graphs, as a run does
        requests, expected = [GenerationRequest(prompt) for prompt in prompts], []
        times.append(measure_seconds(list, build_generator(model).generate(requests, [end], limit, config.max_seq_len)))
        peer_times.append(measure_seconds(run_peer, prompts, best_size, expected))
    same_count = sum(request.tokens == reply for request, reply in zip(requests, expected, strict=True))
    title = f"Greedy generation, {name}, {len(prompts):,} prompts ({same_count:,} replies the same)"
    return Result(title, f"transformers' generate, sorted, batch {best_size}", times, peer_times)


def _score_directly(rows: list[Row]) -> list[Any]:
    """Call the libraries once per reply, with spaCy batched and reduced to its entity recognizer."""
    import sacrebleu
    import spacy
    from nltk.translate import bleu_score, meteor_score, nist_score
    from rouge_score.rouge_scorer import RougeScorer

    from negaposi_recipe.metrics.overlap import compute_f1, count_words, tokenize_text

    warnings.simplefilter("ignore")
    nlp = spacy.load(resources.find_spacy_model(resources.SPACY_MODEL), enable=["ner"])
    wordnet, rouge = resources.load_wordnet(resources.find_wordnet(None)), RougeScorer(["rougeL"])
    texts = [row.prediction for row in rows], [row.reference for row in rows]
    replies, references = ([tokenize_text(text) for text in side] for side in texts)
    scores = [sacrebleu.corpus_bleu(texts[0], [texts[1]]), nist_score.corpus_nist([[r] for r in references], replies)]
    for row, reply, reference in zip(rows, replies, references, strict=True):
        scores += [
            compute_f1(count_words(row.prediction), count_words(other)) for other in (row.reference, row.knowledge)
        ]
        scores.append(rouge.score(row.reference, row.prediction))
        scores.append(bleu_score.sentence_bleu([reference], reply, [(1 / 2,) * 2, (1 / 4,) * 4]))
        scores.append(meteor_score.single_meteor_score(reference, reply, wordnet=wordnet))
    for form in str, str.lower:
        found = (
            [count_words(" ".join(map(str, doc.ents))) for doc in nlp.pipe(map(form, side), batch_size=256)]
            for side in texts
        )
        scores += map(compute_f1, *found, strict=True)
    return scores


def time_scoring(rows: list[Row], direct: bool = False) -> float:
    return measure_seconds(_score_directly if direct else Scorer(), rows)


def benchmark_scoring(options: Namespace) -> Iterator[Result]:
    rows = read_test_rows(options.run)
    times, direct = zip(
        *([run_in_subprocess(time_scoring, rows, flag) for flag in (False, True)] for _ in range(2)), strict=True
    )
    yield Result(f"Scoring {len(rows):,} replies", "A direct loop over the same libraries", times, direct)
