"""The programs in recipes/, with a tiny model."""

import copy
import importlib
import itertools
import json
import re
import runpy
import shutil
import sys
from statistics import fmean

import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM, BertConfig, BertForSequenceClassification, pipeline

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.data import demo
from negaposi_recipe.data.builder import build_dataset
from negaposi_recipe.loss import NegaPosiLoss
from negaposi_recipe.metrics.rows import Row
from negaposi_recipe.reporting.tables import format_number
from tests.support.reference import compute_three_pass_loss
from tests.support.runs import PAIRS, ROOT, build_overrides, read_jsonl, run_training, save_jsonl


def run_program(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    monkeypatch.syspath_prepend(ROOT / "recipes")
    runpy.run_path(str(ROOT / "recipes" / name), run_name="__main__")


def parse_first_column(tables):
    return [(name, float(figure)) for name, figure in re.findall(r"^\| (.+?) +\| +([-+]?[\d.]+)", tables, re.M)]


def test_reproduce_sets_each_row_beside_the_papers(tiny, tmp_path, monkeypatch):
    (data := tmp_path / "data").mkdir()
    save_jsonl(data / "train.jsonl", [row for _, row in demo.build_splits()["valid"]])
    shutil.copy(data / "train.jsonl", data / "test_seen.jsonl")
    settings = build_overrides(tiny, "unused", f"dataset.source={data}", "max_steps=1", "eval.max_examples=12")
    run_program(monkeypatch, "reproduce.py", tmp_path / "runs", *settings)
    run_program(
        monkeypatch,
        "reproduce.py",
        tmp_path / "runs",
        *settings,
        "--only",
        "ours,baseline",
        "--seeds",
        "1",
        "--jobs",
        2,
    )
    f1 = {
        path.parent.name: json.loads(path.read_text())["test_seen"]["f1"] for path in tmp_path.glob("*/*/metrics.json")
    }
    assert len(f1) == 13
    rows = parse_first_column((tmp_path / "runs/tables.md").read_text())
    at = rows.index(("**ours_entity**", round(f1["ours_entity"], 2)))
    gain = round(f1["ours_entity"] - f1["baseline_entity"], 2)
    assert rows[at + 1 : at + 3] == [("minus baseline_entity", gain), ("the paper", 22.59)]
    assert ("**ours (2 seeds)**", round((f1["ours"] + f1["ours-seed1"]) / 2, 2)) in rows
    interval = stats.ttest_rel(
        *([f1[name], f1[f"{name}-seed1"]] for name in ("ours", "baseline"))
    ).confidence_interval()
    assert f"| over seeds | [{interval.low:.2f}, {interval.high:.2f}]" in (tmp_path / "runs/tables.md").read_text()
    logs = {name: read_jsonl(tmp_path / f"runs/{name}/log.jsonl")[0] for name in ("sft", "sft_cosine", "faithful")}
    assert logs["sft_cosine"]["lr"] == logs["faithful"]["lr"] != logs["sft"]["lr"]
    run_program(monkeypatch, "reproduce.py", tmp_path / "runs", *settings, "max_steps=2", "--only", "ours")
    assert {name for name, _ in parse_first_column((tmp_path / "runs/tables.md").read_text())} == {
        "**ours**",
        "the paper",
    }


def test_contradictions_are_counted_as_the_pipeline_finds_them(small_vocabulary, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("negaposi_recipe.utils.filesystem.load_or_compute", lambda _, compute: compute())
    labels = dict(enumerate(["ENTAILMENT", "NEUTRAL", "CONTRADICTION"]))
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    model = BertForSequenceClassification(BertConfig(vocab_size=600, id2label=labels, initializer_range=1.0, **sizes))
    model.save_pretrained(nli := tmp_path / "nli")
    tokenizer = copy.deepcopy(small_vocabulary)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(nli)
    replies = [row["response"] for _, row in demo.build_splits()["valid"]]
    rows = [
        {"prediction": replies[i - 1], "reference": reply, "knowledge": replies[i - 2] if i % 3 else ""}
        for i, reply in enumerate(replies)
    ]
    run_program(monkeypatch, "contradictions.py", save_jsonl(tmp_path / "mine.jsonl", rows), "--model", nli)
    judge, expected = pipeline("text-classification", str(nli)), []
    for name, field in ("mine.jsonl", "prediction"), ("the references", "reference"):
        found = [
            judge({"text": row["knowledge"], "text_pair": row[field]})["label"] for row in rows if row["knowledge"]
        ]
        expected.append((name, round(100 * found.count("CONTRADICTION") / len(found), 2)))
    assert parse_first_column(capsys.readouterr().out) == expected
    assert 0 < expected[0][1] != expected[1][1]


def test_a_sweep_ranks_on_validation_data_alone(tiny, tmp_path, monkeypatch, capsys):
    vary = "--vary", "optimizer.lr=0,1e-2", "--vary", "loss.nega=0.5"
    run_program(monkeypatch, "sweep.py", tmp_path, "--config", "ours", *vary, *build_overrides(tiny, "unused"))
    best = read_jsonl(tmp_path / "optimizer.lr=1e-2,loss.nega=0.5/log.jsonl")[-1]["valid_loss_posi"]
    assert capsys.readouterr().out.splitlines()[-2].split()[:3] == ["optimizer.lr=1e-2", "loss.nega=0.5", f"{best:.2f}"]
    assert not list(tmp_path.glob("*/generations"))


@pytest.mark.parametrize("run", sorted(ROOT.glob("docs/results/short/*/")), ids=lambda run: run.name)
def test_a_published_run_has_the_shipped_settings(run, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "recipes")
    name = run.name.partition("-seed")[0]
    stored, shipped = (
        load_config(str(run / "config.yaml")),
        load_config(name, importlib.import_module("reproduce").ROW_OVERRIDES.get(name, [])),
    )
    for key in "base_model", "batch_size", "loss", "mining", "lr_scheduler":
        assert getattr(stored, key) == getattr(shipped, key)
    assert stored.dataset.corruption == shipped.dataset.corruption
    assert shipped.optimizer.lr in (stored.optimizer.lr, "auto")


def test_the_published_tables_follow_from_the_published_runs(tmp_path, monkeypatch):
    published = ROOT / "docs/results/short"
    shutil.copytree(published, tmp_path / "runs", ignore=shutil.ignore_patterns("tables.md"))
    run_program(monkeypatch, "reproduce.py", tmp_path / "runs", "--tables-only", "max_steps=400")
    assert (tables := (tmp_path / "runs/tables.md").read_text()) == (published / "tables.md").read_text()
    f1 = [
        json.loads(path.read_text())["test_seen"]["f1"]
        for path in published.glob("ours*/metrics.json")
        if "_" not in path.parent.name
    ]
    assert ("**ours (3 seeds)**", round(fmean(f1), 2)) in parse_first_column(tables)


def test_tune_suppress_reports_the_test_logprobs_of_its_runs(tiny, tmp_path, monkeypatch, capsys):
    (data := tmp_path / "data").mkdir()
    names = ["Ann", "Bo", "Cy", "Dee", "Eve"]
    records = [
        {"history": [f"Who met {a}?"], "knowledge": [[a, "met", b]], "response": f"It was {b}."}
        for a, b in itertools.permutations(names, 2)
    ]
    for split in "train", "valid", "test":
        save_jsonl(data / f"{split}.jsonl", records)
    overrides = build_overrides(tiny, "unused", f"dataset.source={data}", "optimizer.lr=1e-2")
    run_program(monkeypatch, "tune_suppress.py", tmp_path / "runs", *overrides)
    pairs = read_jsonl(tmp_path / "runs/pairs/test.jsonl")
    assert len(pairs) == 20 and all(pair["rejected"] == f"It was {pair['history'][0][8:-1]}." for pair in pairs)

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "runs/nega-0/model")
    triplets = build_dataset(load_config("sft", [f"dataset.source={data}"]), tiny)[:]
    expected = -compute_three_pass_loss(model, triplets, NegaPosiLoss()).item() / len(triplets)
    assert float(re.search(r"^sft +(\S+)", capsys.readouterr().out, re.M)[1]) == pytest.approx(expected, abs=0.006)


def test_objectives_are_chosen_on_validation_data_and_then_scored(tiny, tmp_path, monkeypatch):
    source = save_jsonl(tmp_path / "d.jsonl", PAIRS)
    overrides = build_overrides(tiny, "unused", f"dataset.source={source}", "eval.max_examples=2", "optimizer.lr=1e-2")
    names = "dpo_nll,token,unpaired_first_token"
    options = "--config", "suppress", "--only", names, "--trials", 2, "--test", names
    run_program(monkeypatch, "compare_objectives.py", tmp_path, *options, *overrides)
    rows = {path.parents[1].name: read_jsonl(path) for path in tmp_path.glob("*/generations/valid.jsonl")}
    lines = {name: read_jsonl(tmp_path / name / "log.jsonl")[-1] for name in rows}
    validation = (tmp_path / "validation.md").read_text()
    assert {name.strip("*"): value for name, value in parse_first_column(validation) if "*" in name} == {
        name: round(line["valid_first_error_probability"], 2) for name, line in lines.items()
    }
    assert len(rows) == 8
    scored = {path.parents[1].name for path in tmp_path.glob("*/generations/test.jsonl")}
    assert scored == {"start", "sft", *re.search(r"Chosen: (.*)\.", validation)[1].split(", ")}
    (token,) = (name for name in scored if name.startswith("token"))
    value, control = (
        json.loads((tmp_path / name / "metrics.json").read_text())["test"]["first_error_probability"]
        for name in (token, "sft")
    )
    rows = parse_first_column((tmp_path / "test.md").read_text())
    assert rows[rows.index((f"**{token}**", round(value, 2))) + 1] == ("minus sft", round(value - control, 2))


def search_weights(monkeypatch, name, compute_metrics):
    """Return the trials of the objective `name`, best first, if a value gives `compute_metrics(value)`."""
    monkeypatch.syspath_prepend(ROOT / "recipes")
    recipe = importlib.import_module("compare_objectives")
    control = {"first_error_probability": 8, "unsupported": 20, "perplexity": 10, "f1": 20}

    def run_trial(_, name, *overrides):
        return recipe.Trial(name, overrides, None, control | compute_metrics(float(overrides[-1].partition("=")[2])))

    monkeypatch.setattr(recipe.Experiment, "run_trial", run_trial)
    return recipe.Experiment(None, "", [], 1).tune_objective(name, recipe.Trial("sft", (), None, control), (), 3)


@pytest.mark.parametrize(
    ("compute_metrics", "expected"),
    [
        (lambda weight: {"first_error_probability": 8 / weight}, [8, 4, 2]),
        (lambda weight: {"first_error_probability": 8 / weight, "perplexity": 10 + weight / 10}, [2.8, 2, 4]),
        (lambda weight: {"first_error_probability": 8 / weight, "f1": 20 - weight / 5}, [2.8, 2, 4]),
        (lambda weight: {"first_error_probability": 8 - weight / 10, "unsupported": 20 + weight}, [2, 4, 8]),
    ],
)
def test_the_weight_search_covers_marked_errors_and_generated_text(monkeypatch, compute_metrics, expected):
    trials = search_weights(monkeypatch, "token", compute_metrics)
    assert [trial.name for trial in trials] == [f"token-{weight}" for weight in expected]


def test_a_small_trial_value_is_not_rounded(monkeypatch):
    trials = search_weights(monkeypatch, "dpo", lambda lr: {"perplexity": 10 + 2e5 * lr})
    assert "optimizer.lr=1.2e-06" in [trial.overrides[-1] for trial in trials]


def test_objectives_on_mined_negatives_are_chosen_by_generated_text(tiny, tmp_path, monkeypatch):
    overrides = build_overrides(tiny, "unused", "max_steps=2", "validation.max_examples=4", "mining.every_n_steps=1")
    options = "--config", "faithful", "--only", "token", "--trials", 1
    run_program(monkeypatch, "compare_objectives.py", tmp_path, *options, *overrides)
    assert {path.name for path in tmp_path.glob("*/generations/*")} == {"valid.jsonl"}


def mark_digits(examples, replies):
    assert not any(example.response for example in examples)
    return [[match.span() for match in re.finditer(r"\d", reply)] for reply in replies]


def test_checkers_are_scored_against_the_labels(tmp_path, monkeypatch, capsys):
    pairs = [("At 9.", "At [[7]]."), ("At noon.", "At [[7]] or 8."), ("Yes.", "[[No]]."), ("One.", "[[2]] [[or so]].")]
    for split in "train", "valid":
        save_jsonl(tmp_path / f"{split}.jsonl", [{"history": "When?", "chosen": a, "rejected": b} for a, b in pairs])
    options = "--config", "suppress", "--checkers", f"{__name__}.mark_digits", f"dataset.source={tmp_path}"
    run_program(monkeypatch, "score_checkers.py", *options)
    cells = capsys.readouterr().out.splitlines()[-1].split("|")[2:-1]
    assert [float(cell) for cell in cells] == [75, 75, 25, 75, 60]


def test_the_curve_has_the_scores_of_runs_that_end_at_each_quarter(tiny, tmp_path, monkeypatch):
    settings = "eval.max_examples=12", "optimizer.lr=1e-2"
    for _ in "first", "resumed":
        run_program(monkeypatch, "training_curve.py", tmp_path, "--steps", 8, *build_overrides(tiny, "x", *settings))
    run = run_training(tiny, tmp_path / "whole", *settings, "max_steps=6", "eval.splits=valid")
    expected = json.loads((run / "metrics.json").read_text())["valid"]
    scores, _ = re.findall(r"ours, step 6 (.*)", (tmp_path / "curve.md").read_text())
    keys = "f1", "rouge_l", "bleu4", "kf1", "ef1_lower", "perplexity"
    assert scores.replace("|", " ").split() == [format_number(expected[key]) for key in keys]
    assert (tmp_path / "curve.svg").read_text().count("<svg") == 1


def test_opening_shares_count_thanks_in_the_last_user_turn_only(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "recipes")
    compute_opening_shares = runpy.run_path(str(ROOT / "recipes/training_curve.py"))["compute_opening_shares"]
    replies = {
        "User: Thanks!\nAssistant:": "You're Welcome.",
        "User: Hi\nAssistant: Hello\nUser: ok, thank you\nAssistant:": "I'm glad.",
        "User: Thanks!\nAssistant: Sure.\nUser: Who wrote it?\nAssistant:": "It was welcome.",
        "User: Name a film.\nKnowledge: Thank You for Smoking\nAssistant:": "Its name is welcome.",
    }
    rows = [Row("", "", prompt=prompt) for prompt in replies]
    assert compute_opening_shares(rows, list(replies.values())) == [25, 50]
    assert compute_opening_shares(rows[2:], ["I", "I do"]) == [100, None]


def test_only_turns_with_knowledge_are_exported(tmp_path, monkeypatch):
    run_program(monkeypatch, "export_grounded.py", tmp_path, "demo")
    for split, rows in demo.build_splits().items():
        expected = [(row["history"], row["response"]) for _, row in rows if "knowledge" in row]
        assert [(row["history"], row["response"]) for row in read_jsonl(tmp_path / f"{split}.jsonl")] == expected
