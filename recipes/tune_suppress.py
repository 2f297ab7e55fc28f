"""Chooses the weight of token-level unlikelihood, alone, on validation pairs, then sets it beside `sft` on test pairs.

    python recipes/tune_suppress.py DIRECTORY [key=value ...]

The pairs are made from OpenDialKG with a mistake that models do make: where the reply gives the fact from
its knowledge, the bad reply names another entity from the same context. Run it again to resume.
"""

import sys
from pathlib import Path
from random import Random

import numpy as np
import torch

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.data.builder import build_dataset
from negaposi_recipe.data.sources import load_corpus
from negaposi_recipe.data.triplets import TripletDataset
from negaposi_recipe.distributed import DistributedContext
from negaposi_recipe.metrics.definitions import METRICS
from negaposi_recipe.metrics.statistics import bootstrap_metrics
from negaposi_recipe.models.hub import compute_model_fingerprint, model_folder
from negaposi_recipe.nlp.segmentation import contains_phrase
from negaposi_recipe.recipe import run_recipe
from negaposi_recipe.reporting.tables import format_interval, format_table
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.training.engine import Engine
from negaposi_recipe.types import Example
from negaposi_recipe.utils.filesystem import compute_digest, load_or_compute, write_jsonl

WEIGHTS = (0.1, 0.25, 0.5, 1)
TOLERANCE = 0.02  # the share of sft's gain on the chosen replies that a weight may give up
TEST_PAIR_COUNT = 400
SETTINGS = [
    "base_model=distilbert/distilgpt2",
    "max_steps=100",
    "optimizer.lr=1e-4",
    "eval.max_examples=0",
    "loss=negaposi_recipe.loss.NegaPosiLoss",
]
MEASURES = ("chosen_logp", "rejected_logp", "error_logp")


def build_pairs(examples: list[Example]) -> list[dict[str, object]]:
    rng, records = Random(0), []
    names: dict[str, set[str]] = {}
    for example in examples:
        seen = names.setdefault(example.dialogue_id, set())
        seen.update(name for head, _, tail in example.triples for name in (head, tail) if name[:1].isupper())
        history = [turn.content for turn in example.history[-3:]]
        history_text = "\n".join(history)
        facts = [name for name in sorted(seen) if name in example.response and name in example.knowledge]
        facts = [name for name in facts if not contains_phrase(history_text, name)]
        others = [name for name in sorted(seen) if name in history_text and not contains_phrase(example.response, name)]
        if facts and others:
            rejected = example.response.replace(rng.choice(facts), rng.choice(others), 1)
            record = {"dialogue_id": example.dialogue_id, "history": history, "knowledge": example.knowledge}
            records.append(record | {"chosen": example.response, "rejected": rejected})
    return records


def compute_pair_logprobs(directory: Path, model: Path) -> dict[str, list[float]]:
    """Each test pair's log-probabilities under a model."""
    config = RunDirectory(directory).read_config()
    train = build_dataset(config, model)
    test = TripletDataset(train.tokenizer, train.corpus, train.corpus.splits["test"])
    engine = Engine(config, model, DistributedContext(torch.device("cpu")), 1)
    usable = [
        (e.dialogue_id, engine.compute_validation_metrics(engine.collate_validation([t])))
        for e, t in zip(test.examples, test, strict=True)
        if t.negatives
    ]
    return {"ids": [name for name, _ in usable], **{key: [line[key] for _, line in usable] for key in MEASURES}}


def main(directory: Path, overrides: list[str]) -> None:
    corpus = load_corpus(load_config("suppress", overrides).dataset.source)
    write_jsonl(directory / "pairs/train.jsonl", build_pairs(corpus.splits["train"]))
    write_jsonl(directory / "pairs/valid.jsonl", build_pairs(corpus.splits["valid"]))
    test = build_pairs([example for split in corpus.get_evaluation_splits("test").values() for example in split])
    write_jsonl(directory / "pairs/test.jsonl", Random(0).sample(test, min(len(test), TEST_PAIR_COUNT)))

    valid = {}
    for weight in (0, *WEIGHTS):  # 0 is sft
        output = directory / f"nega-{weight}"
        own = [f"dataset.source={directory / 'pairs'}", f"loss.nega={weight}", f"output_dir={output}"]
        run_recipe(
            config := load_config("suppress", [*SETTINGS, *overrides, *own, f"validation.at_start={weight == 0}"])
        )
        lines = [line for line in RunDirectory(output).read_log() if "valid_loss" in line]
        valid.setdefault("before", lines[0])
        valid[weight] = lines[-1]
    rows = [[str(name), *(f"{line[f'valid_{key}']:.2f}" for key in MEASURES)] for name, line in valid.items()]
    print(format_table(["validation, loss.nega", *MEASURES], rows))

    gain = {name: line["valid_chosen_logp"] - valid["before"]["valid_chosen_logp"] for name, line in valid.items()}
    allowed = [weight for weight in WEIGHTS if gain[weight] >= (1 - TOLERANCE) * gain[0]] or WEIGHTS[:1]
    best = min(allowed, key=lambda weight: valid[weight]["valid_error_logp"])

    models = {"before": model_folder(config.base_model), "sft": directory / "nega-0/model"}
    models[f"suppress, {best}"] = directory / f"nega-{best}/model"
    results = {
        name: load_or_compute(
            f"pairs-{compute_digest([test, compute_model_fingerprint(path)])}",
            lambda path=path: compute_pair_logprobs(directory / "nega-0", path),
        )
        for name, path in models.items()
    }
    rows = [[name, *(f"{np.mean(result[key]):.2f}" for key in MEASURES)] for name, result in results.items()]
    _, sft, suppress = results.values()
    numbers = [{key: [(value, 1) for value in side[key]] for key in MEASURES} for side in (suppress, sft)]
    a, b = bootstrap_metrics(numbers, sft["ids"], metrics=dict.fromkeys(MEASURES, METRICS["length"]))  # plain means
    estimates = [a[key].subtract(b[key]) for key in MEASURES]
    rows.append(["suppress - sft", *(f"{e.value:+.2f} {format_interval(e)}" for e in estimates)])
    print(format_table([f"test, {len(sft['ids'])} pairs", *MEASURES], rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
