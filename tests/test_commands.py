"""`negaposi triplets`, `generate`, `evaluate` and `compare`."""

import csv
import io
import json
import shutil
import sys

import pytest
from datasets import load_dataset
from trl import DPOConfig, DPOTrainer

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.data import demo
from negaposi_recipe.data.builder import build_dataset
from tests.support.runs import PAIRS, read_jsonl, run_training, save_jsonl

SCORED = "eval.max_examples=30", "max_steps=25", "optimizer.lr=1e-2", "dataset.history_turns=2"


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    for name, shipped, seed in ("a", "ours", 0), ("a1", "ours", 1), ("b", "sft", 0):
        run_training(tiny, directory / name, *SCORED, f"seed={seed}", name=shipped)
    return directory


@pytest.fixture
def test_file(tmp_path):
    return save_jsonl(tmp_path / "test.jsonl", [row for _, row in demo.build_splits()["test"]])


def test_triplets_shows_errors_and_counts_and_keeps_the_terminal_safe(negaposi, tiny, tmp_path):
    (data := tmp_path / "data").mkdir()
    records = [
        {"history": ["\x1b[2J Who?"], "chosen": "It is Ann, yes.", "rejected": ["It is \x07Bo, yes.", "It is Ann."]},
        {"history": ["word " * 600], "chosen": "Same.", "rejected": "Same."},
        {"history": ["Hi"], "chosen": "word " * 600},
    ]
    save_jsonl(data / "train.jsonl", records)
    shown = negaposi("triplets", "--config", "suppress", f"base_model={tiny}", f"dataset.source={data}")
    assert "- It is [[\\x07Bo]], yes." in shown and "- It is Ann[[]]." in shown and "\x1b" not in shown
    for count in "Skipped 1: examples whose reply", "1 (50.0%): identical pairs", "1 (50.0%): prompts shortened":
        assert count in shown
    assert "Bo" not in negaposi("triplets", "--config", "sft", f"base_model={tiny}", f"dataset.source={data}")


@pytest.mark.parametrize("model", ["tiny", "smollm"])
def test_an_export_reads_back_as_the_same_triplets(negaposi, request, model, tmp_path):
    directory, path = request.getfixturevalue(model), tmp_path / "data/train.jsonl"
    settings = [f"base_model={directory}", "dataset.source=demo", "dataset.corruption=entity", "dataset.negatives=2"]
    negaposi("triplets", "--config", "ours", *settings, "--output", path)

    def build_tokens(*more):
        dataset = build_dataset(load_config("ours", [*settings, *more]), directory)
        return [(t.prompt.tokens, t.positive, [branch[:2] for branch in t.negatives]) for t in dataset]

    assert build_tokens(f"dataset.source={path.parent}") == build_tokens()


def test_trl_tokenizes_an_export_to_the_same_triplets(negaposi, tiny, tmp_path):
    path = tmp_path / "pairs.jsonl"
    negaposi("triplets", "--config", "ours_entity", f"base_model={tiny}", "dataset.source=demo", "--output", path)
    pairs = load_dataset("json", data_files=str(path), split="train", cache_dir=tmp_path)
    options = DPOConfig(str(tmp_path), max_steps=1, use_cpu=True, bf16=False, report_to=[], save_strategy="no")
    trainer = DPOTrainer(str(tiny), args=options, train_dataset=pairs)
    triplets = build_dataset(load_config("ours_entity", ["dataset.source=demo"]), tiny)
    expected = [(t.prompt.tokens, t.positive, t.negatives[0].tokens if t.negatives else t.positive) for t in triplets]
    assert [(row["prompt_ids"], row["chosen_ids"], row["rejected_ids"]) for row in trainer.train_dataset] == expected


def test_generate_builds_the_prompts_of_training(negaposi, runs, test_file, tiny):
    def generate(*arguments):
        return [json.loads(line) for line in negaposi("generate", *arguments, "--input", test_file).splitlines()]

    greedy = generate(runs / "a")
    found = {row["id"]: (row["prompt"], row["prediction"]) for row in greedy}
    assert all(
        found[row["id"]] == (row["prompt"], row["prediction"]) for row in read_jsonl(runs / "a/generations/test.jsonl")
    )
    assert generate(runs / "a/model") == greedy != generate(tiny)
    sampled = generate(runs / "a", "--temperature", "0.9")
    assert (
        sampled
        == generate(runs / "a", "--temperature", "0.9")
        != generate(runs / "a", "--temperature", "0.9", "--seed", 1)
    )


def test_generate_takes_contexts_without_replies(negaposi, tiny, tmp_path):
    (tmp_path / "q.txt").write_text("Who?\n\n")
    (tmp_path / "q.csv").write_text("history\nWho?\n")
    save_jsonl(tmp_path / "q.jsonl", [{"messages": [{"role": "user", "content": "Who?"}]}])
    for name in "q.txt", "q.csv", "q.jsonl":
        row = json.loads(negaposi("generate", tiny, "--input", tmp_path / name, "--max-new-tokens", 2))
        assert (row["prompt"], row["reference"]) == ("User: Who?\nAssistant:", "")


def test_chat(negaposi, runs, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n/knowledge K2\nMore\n/reset\nAgain\n"))
    negaposi("generate", runs / "a", "--knowledge", "K1", "--output", tmp_path / "chat.jsonl")
    first, second, third = read_jsonl(tmp_path / "chat.jsonl")
    assert first["prompt"] == "User: Hi\nKnowledge: K1\nAssistant:"
    assert second["prompt"] == f"Assistant: {first['prediction']}\nUser: More\nKnowledge: K2\nAssistant:"
    assert third["prompt"] == "User: Again\nKnowledge: K2\nAssistant:"


def test_a_run_is_scored_again_or_on_other_data(negaposi, runs, test_file, tmp_path):
    run = shutil.copytree(runs / "a", tmp_path / "run")
    metrics = json.loads((run / "metrics.json").read_text())
    assert json.loads(negaposi("score", run / "generations/test.jsonl", "--json")) == metrics["test"]
    shutil.rmtree(run / "checkpoints"), (run / "metrics.json").unlink()
    negaposi("evaluate", run)
    for change in ("--data", test_file), ("eval.max_examples=2",), ("batch_size=99",):
        assert "--output" in negaposi("evaluate", run, *change, fails=True)
    negaposi("evaluate", run, "--data", test_file, "--output", other := tmp_path / "other", "eval.max_examples=null")
    assert len(read_jsonl(other / "generations/test.jsonl")) == len(read_jsonl(test_file))
    assert json.loads((run / "metrics.json").read_text()) == metrics
    assert "not scored on the same test set" in negaposi("compare", run, other, fails=True)


def test_evaluate_keeps_the_scores_before_training_and_refuses_a_file_that_splits_anew(negaposi, tiny, tmp_path):
    records = [{"history": [f"Who is number {n}?"], "response": f"It is {n}."} for n in range(120)]
    data = save_jsonl(tmp_path / "data.jsonl", records[:100])
    run = run_training(tiny, tmp_path / "run", f"dataset.source={data}", "eval.max_examples=9", "eval.base_model=true")
    assert "test, before" in negaposi("evaluate", run)
    save_jsonl(data, records)
    for output in (
        (),
        ("--output", tmp_path / "other"),
        ("--output", tmp_path / "other", f"dataset.source={tmp_path}/../{tmp_path.name}/data.jsonl"),
    ):
        assert "splits differently" in negaposi("evaluate", run, *output, fails=True)


def parse_table(text):
    return {(row["system"], row["metric"]): row for row in csv.DictReader(io.StringIO(text))}


def test_compare_groups_seeds_and_tests_against_the_first(negaposi, runs):
    a, a1, b = (json.loads((runs / name / "metrics.json").read_text())["test"]["f1"] for name in ("a", "a1", "b"))
    rows = parse_table(negaposi("compare", runs / "b", runs / "a", runs / "a1", "--format", "csv"))
    row = {
        key: float(value)
        for key, value in rows["a (2 seeds)", "f1"].items()
        if key not in ("split", "system", "metric")
    }
    expected = {"value": (a + a1) / 2, "seed_sd": abs(a - a1) / 2**0.5, "difference": (a + a1) / 2 - b}
    assert {key: row[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert (
        row["low"] < row["value"] < row["high"] and row["difference_low"] < row["difference"] < row["difference_high"]
    )
    assert rows["b", "f1"]["p"] == ""


def test_compare_labels_stale_scores_of_an_extended_run_with_their_step(negaposi, tiny, tmp_path, monkeypatch):
    def run(name, *settings):
        return run_training(tiny, tmp_path / name, "eval.max_examples=6", *settings)

    def list_systems(other):
        return {system for system, _ in parse_table(negaposi("compare", longer, other, "--format", "csv"))}

    longer, stopped = run("a", "max_steps=2"), run("b", "max_steps=1", "seed=1")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("negaposi_recipe.training.engine.Engine.train_step", lambda *_: sys.exit(1))
        run("b", "max_steps=2", "seed=1")
    assert list_systems(stopped) == {"a", "b at step 1"}
    negaposi("evaluate", stopped, "--output", tmp_path / "c")
    assert list_systems(tmp_path / "c") == {"a", "c at step 1"}
    assert list_systems(run("b", "max_steps=1", "seed=1")) == {"a", "b"}
    assert list_systems(run("b", "max_steps=2", "seed=1")) == {"a (2 seeds)"}


def test_compare_pairs_a_sorted_file_with_a_run_and_keeps_names_as_text(negaposi, runs, tmp_path):
    path = save_jsonl(tmp_path / "=a_b|c&d.jsonl", read_jsonl(runs / "a/generations/test.jsonl")[::-1])
    row = parse_table(negaposi("compare", runs / "a", path, "--format", "csv"))["'=a_b|c&d.jsonl", "f1"]
    assert [float(row[key]) for key in ("difference", "difference_low", "difference_high", "p")] == [0, 0, 0, 1]
    for ending, escaped in (".md", r"=a\_b\|c\&d"), (".tex", r"=a\_b|c\&d"), (".html", "=a_b|c&amp;d"):
        assert "95% interval" in negaposi("compare", runs / "a", path, "--output", output := tmp_path / f"out{ending}")
        assert escaped in output.read_text()


def test_a_file_with_ids_of_its_own_finds_its_split(negaposi, tiny, tmp_path):
    (data := tmp_path / "data").mkdir()
    for split, replies in {"train": "abc", "test_a": "def", "test_b": "ggh"}.items():
        save_jsonl(data / f"{split}.jsonl", [{"history": [f"{n}?"], "response": r} for n, r in enumerate(replies)])
    run = run_training(tiny, tmp_path / "run", f"dataset.source={data}", "eval.max_examples=null")
    rows = [{"id": f"mine-{n}", "reference": reply, "prediction": "g"} for n, reply in enumerate("ggh")]
    found = parse_table(negaposi("compare", run, save_jsonl(tmp_path / "b.jsonl", rows), "--format", "csv"))
    assert found["b.jsonl", "f1"]["split"] == "test_b"


def test_different_signatures_are_never_compared_silently(negaposi, runs, tmp_path):
    old = shutil.copytree(runs / "b", tmp_path / "old")
    scores = json.loads((old / "scores/test.json").read_text())
    scores["signature"]["nltk"] = "3.0"
    (old / "scores/test.json").write_text(json.dumps(scores))
    assert "different signatures: nltk" in negaposi("compare", runs / "a", old, fails=True)
    assert "difference" in negaposi("compare", runs / "a", old, "--rescore")


def test_runs_on_different_columns_are_not_seeds_of_one_row(negaposi, tiny, tmp_path):
    data = save_jsonl(tmp_path / "d.jsonl", [pair | {"other": " It is Cy."} for pair in PAIRS])
    overrides = f"dataset.source={data}", "dataset.split_seed=0", "eval.max_examples=2", "max_steps=1"
    a = run_training(tiny, tmp_path / "a", *overrides, name="suppress")
    b = run_training(tiny, tmp_path / "b", *overrides, "seed=1", "dataset.column_map.rejected=other", name="suppress")
    assert {system for system, _ in parse_table(negaposi("compare", a, b, "--format", "csv"))} == {"a", "b"}
