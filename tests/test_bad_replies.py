"""Bad replies without a correction, span weights and span metrics, through whole runs."""

from itertools import chain

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.data.builder import build_dataset
from negaposi_recipe.utils.filesystem import read_json
from tests.support.models import compute_logits
from tests.support.runs import read_jsonl, read_steps, run_training, save_jsonl

BAD = [
    {"history": f"Who is {n}?", "rejected": f"It is Bo {n} I think.", "error_spans": [{"text": "Bo", "type": "name"}]}
    for n in range(30)
]
MIXED = [
    *BAD[:15],
    *({"history": f"Who was {n}?", "chosen": "It was Ann.", "rejected": "It was [[Bo]]."} for n in range(15)),
    *({"history": f"Is it {n}?", "response": "Yes."} for n in range(15)),
]


def test_the_loss_has_span_weights_and_a_denominator_without_good_replies(tiny, tmp_path):
    spans = [{"text": "Bo", "weight": 3}, {"text": "think"}]
    save_jsonl(tmp_path / "train.jsonl", [BAD[0] | {"error_spans": spans}])
    overrides = f"dataset.source={tmp_path}", "dropout=0", "max_steps=1", "loss.kl=0"
    (line,) = read_steps(run_training(tiny, tmp_path / "run", *overrides, "loss.nega=0.5", name="base"))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny), AutoTokenizer.from_pretrained(tiny)
    prompt, parts = (
        tokenizer.encode("User: Who is 0?\nAssistant:"),
        [" It is", " Bo", " 0 I", " think", ".<|endoftext|>"],
    )
    reply = tokenizer.encode("".join(parts))
    weights = torch.tensor(
        [weight for part, weight in zip(parts, [0, 3, 0, 1, 0], strict=True) for _ in tokenizer.encode(part)]
    )
    p = compute_logits(model, prompt + reply[:-1])[len(prompt) - 1 :].softmax(-1)[range(len(reply)), reply]
    assert line["loss"] == pytest.approx(-0.5 * (weights * (1 - p).log()).sum().item() / len(reply), rel=1e-3)
    assert line["error_p"] == pytest.approx((weights * p).sum().item() / weights.sum().item(), rel=1e-4)


@pytest.mark.parametrize("records", [BAD, MIXED], ids=["alone", "mixed"])
def test_bad_replies_are_previewed_exported_trained_and_scored(tiny, tmp_path, negaposi, records):
    overrides = f"base_model={tiny}", f"dataset.source={save_jsonl(tmp_path / 'd.jsonl', records)}"
    assert "Assistant: ▸\n  - It is [[Bo]] " in negaposi(
        "triplets", "--config", "suppress", *overrides, "--output", tmp_path / "export/train.jsonl"
    )
    original, exported = (
        build_dataset(load_config("suppress", [*overrides, "dataset.corruption=null", *more]), tiny)
        for more in ([], [f"dataset.source={tmp_path / 'export'}"])
    )
    assert [(t.prompt.tokens, t.positive, [n[:2] for n in t.negatives]) for t in exported if len(t.positive) != 4] == [
        (t.prompt.tokens, t.positive, [n[:2] for n in t.negatives]) for t in original if len(t.positive) != 4
    ]

    run = run_training(
        tiny,
        tmp_path / "run",
        overrides[1],
        "eval.max_examples=null",
        "eval.base_model=true",
        "max_steps=20",
        name="suppress",
    )
    before, after = (read_json(path / "metrics.json")["test"] for path in (run / "base", run))
    assert after["error_probability"] < before["error_probability"] and (after["f1"] is None) == (records is BAD)
    assert 'class="verdict">Did the marked errors in test become less likely?' in (run / "report.html").read_text()
    assert "valid_first_error_probability" in read_jsonl(run / "log.jsonl")[0]
    assert "marked errors" in negaposi("compare", run, run)


def test_span_metrics_of_any_model_match_transformers(tiny, tmp_path, negaposi):
    spans = [{"text": "Bo", "type": "name"}, {"text": "7", "type": "time"}]
    data = save_jsonl(
        tmp_path / "d.jsonl",
        [{"history": "Who?", "chosen": "It is Ann at 9.", "rejected": "It is Bo at 7.", "error_spans": spans}],
    )
    negaposi(
        "evaluate",
        tiny,
        "--data",
        data,
        "--output",
        tmp_path / "scores",
        "dataset.span_label_field=type",
        "eval.max_new_tokens=2",
    )
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny), AutoTokenizer.from_pretrained(tiny)

    def compute_probabilities(*parts):
        prompt, pieces = (
            tokenizer.encode("User: Who?\nAssistant:"),
            [tokenizer.encode(part) for part in (*parts, ".<|endoftext|>")],
        )
        reply = list(chain(*pieces))
        p = compute_logits(model, prompt + reply[:-1])[len(prompt) - 1 :].softmax(-1)[range(len(reply)), reply]
        return p.split(list(map(len, pieces)))

    good, (start, name, middle, hour, end) = (
        compute_probabilities(" It is", " Ann at 9"),
        compute_probabilities(" It is", " Bo", " at", " 7"),
    )
    hour, middle = (
        (hour[1:], torch.cat([middle, hour[:1]])) if len(hour) > 1 else (hour, middle)
    )  # the space is not marked
    expected = {
        "first_error_probability": name[0],
        "first_error_probability/time": hour[0],
        "error_probability": torch.cat([name, hour]).mean(),
        "error_probability/name": name.mean(),
        "unmarked_probability": torch.cat([start, middle, end]).mean(),
        "pair_accuracy": torch.cat(good).log().mean() > torch.cat([start, name, middle, hour, end]).log().mean(),
        "divergence_accuracy": good[1][0] > name[0],
    }
    actual = read_json(tmp_path / "scores/metrics.json")["test"]
    assert {key: actual[key] for key in expected} == pytest.approx(
        {key: 100 * float(value) for key, value in expected.items()}, rel=1e-3
    )


def test_long_knowledge_is_cut_or_skipped_and_listed(tiny, tmp_path, negaposi):
    save_jsonl(
        tmp_path / "train.jsonl", [MIXED[15], MIXED[16] | {"id": "long", "knowledge": "It is set in a town. " * 200}]
    )
    arguments = "triplets", "--config", "suppress", f"base_model={tiny}", f"dataset.source={tmp_path}", "--notes"
    assert "train, id long: skipped: examples whose reply, knowledge" in negaposi(*arguments)
    output = negaposi(*arguments, "dataset.truncate_knowledge=true")
    assert "train, id long: changed" in output and "User: Who was 1?" in output and "shortened" not in output
