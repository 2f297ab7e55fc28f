"""How often an NLI model finds that a reply contradicts its turn's knowledge. It shares no rule with `unsupported`.

    python recipes/contradictions.py runs/sft runs/faithful

It takes runs and files of generations, as `negaposi compare` does. Differences are from the first. Verdicts are cached.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from negaposi_recipe.evaluation.comparison import compare_systems, load_systems
from negaposi_recipe.metrics.definitions import Metric
from negaposi_recipe.metrics.scorer import Scorer
from negaposi_recipe.metrics.statistics import bootstrap_metrics
from negaposi_recipe.models import hub
from negaposi_recipe.reporting.tables import (
    format_difference_with_interval,
    format_estimate_with_interval,
    format_table,
)
from negaposi_recipe.utils.device import resolve_device
from negaposi_recipe.utils.errors import UserError, handle_cli_errors
from negaposi_recipe.utils.filesystem import compute_digest, load_or_compute
from negaposi_recipe.utils.logging import print_result, track_progress

VERDICTS = {
    "contradiction": Metric("Contradicts", "the knowledge"),
    "entailment": Metric("Follows", "from the knowledge"),
}
BATCH_SIZE = 32
Pair = tuple[str, str]  # knowledge, reply


def build_classifier(name: str) -> Callable[[Sequence[Pair]], list[str]]:
    directory, device = hub.model_folder(name), resolve_device("auto")
    tokenizer = AutoTokenizer.from_pretrained(directory)
    model = AutoModelForSequenceClassification.from_pretrained(directory, dtype=torch.float32).to(device)
    labels = {index: label.lower() for index, label in model.config.id2label.items()}
    if not VERDICTS.keys() <= set(labels.values()):
        raise UserError(f"{name} is not an NLI model: its labels are {', '.join(labels.values())}.")

    @torch.inference_mode()
    def classify_pairs(pairs: Sequence[Pair]) -> list[str]:
        ordered, verdicts = sorted(set(pairs), key=lambda pair: (len("".join(pair)), pair)), {}  # minimizes padding
        for start in track_progress(range(0, len(ordered), BATCH_SIZE), "Judging"):
            batch = ordered[start : start + BATCH_SIZE]
            inputs = tokenizer(batch, padding=True, truncation=True, return_tensors="pt").to(device)
            verdicts.update(zip(batch, model(**inputs).logits.argmax(-1).tolist(), strict=True))
        return [labels[verdicts[pair]] for pair in pairs]

    return lambda pairs: load_or_compute(
        f"nli-{compute_digest([hub.compute_model_fingerprint(directory), pairs])}",
        functools.partial(classify_pairs, pairs),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--model", default="cross-encoder/nli-deberta-v3-small", help="a Hub id or a folder")
    arguments = parser.parse_args()
    systems = load_systems(arguments.runs, Scorer())
    splits = compare_systems(systems).results  # which refuses systems that answered different turns
    classify_pairs = build_classifier(arguments.model)

    for split in splits:
        rows = max((system.rows[split] for system in systems), key=lambda rows: any(row.knowledge for row in rows))
        if not (turns := [index for index, row in enumerate(rows) if row.knowledge]):
            raise UserError(f"No turn of {split} has knowledge to contradict.")
        replies = [(system.name, [system.rows[split][i].prediction for i in turns]) for system in systems]
        replies.append(
            ("the references", [rows[i].reference for i in turns])
        )  # human replies show the false positive rate
        verdicts = [
            classify_pairs([(rows[i].knowledge, t) for i, t in zip(turns, texts, strict=True)]) for _, texts in replies
        ]
        numbers = [
            {key: [(verdict == key, 1) for verdict in system_verdicts] for key in VERDICTS}
            for system_verdicts in verdicts
        ]
        results = bootstrap_metrics(numbers, [rows[i].dialogue_id for i in turns], metrics=VERDICTS)
        table = []
        for (name, _), result in zip(replies, results, strict=True):
            table.append(cells := [name])
            for key, estimate in result.items():
                change = None if result is results[0] else estimate.subtract(results[0][key])
                cells += [
                    format_estimate_with_interval(estimate),
                    format_difference_with_interval(change),
                ]
        header = [label for metric in VERDICTS.values() for label in (metric.label, "difference")]
        print_result(format_table([f"{split}, {len(turns):,} turns", *header], table, "pipe") + "\n")


if __name__ == "__main__":
    with handle_cli_errors():
        main()
