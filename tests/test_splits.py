"""Held-out data shares no dialogue, prompt or near-duplicate with the training split."""

import json
import os
import re
from collections import Counter
from itertools import chain
from random import Random

import pytest

from negaposi_recipe.data.sources import load_corpus
from tests.support.records import make_messages
from tests.support.runs import run_training, save_jsonl


@pytest.mark.parametrize("window", [2, 99])
def test_a_single_file_is_split_by_dialogue_with_the_seed(tmp_path, window):
    dialogues = [["Hi", *(f"{d} turn {t}" for t in range(5))] for d in range(40)]
    records = [{"history": turns[:t][-window:], "response": turns[t]} for turns in dialogues for t in range(1, 6)]
    path = str(save_jsonl(tmp_path / "d.jsonl", records))
    splits = load_corpus(path).splits
    members = {name: Counter(e.response.split()[0] for e in examples) for name, examples in splits.items()}
    assert {name: list(counts.values()) for name, counts in members.items()} == {
        "train": [5] * 32,
        "valid": [5] * 4,
        "test": [5] * 4,
    }
    assert load_corpus(path).splits == splits != load_corpus(path, seed=1).splits


def make_records(shape, turns):
    for t in range(1, len(turns), 2):
        text = "".join(f"\n\n{('Human', 'Assistant')[i % 2]}: {turn}" for i, turn in enumerate(turns[: t + 1]))
        yield {
            "history": {"history": turns[:t], "response": turns[t]},
            "pairs": {"chosen": make_messages(*turns[: t + 1]), "rejected": make_messages(*turns[:t], "No.")},
            "implicit": {"chosen": text, "rejected": text[:-1] + "x"},
            "messages": {"messages": make_messages(*turns)},
            "knowledge": {"history": ["Summarise this."], "knowledge": turns[-1], "response": turns[t]},
        }[shape]


@pytest.mark.parametrize("greeting", [[], ["Hi", "How can I help?"]])
@pytest.mark.parametrize("shape", ["history", "pairs", "implicit", "messages", "knowledge"])
def test_shuffled_dialogues_neither_leak_nor_merge(tmp_path, shape, greeting):
    dialogues = [[*greeting, *(f"dialogue{d} turn {t}" for t in range(6))] for d in range(50)]
    records = [record for turns in dialogues for record in make_records(shape, turns)]
    Random(0).shuffle(records)
    splits = load_corpus(str(save_jsonl(tmp_path / "d.jsonl", records))).splits
    members = [set(re.findall(r"dialogue\d+", " ".join(e.context + e.response for e in s))) for s in splits.values()]
    assert sum(map(len, members)) == 50 and min(map(len, members)) >= 4 and len(members) == 3


def count_leaks(path, records):
    """Return the held-out rows whose `id`, up to its hyphen, is also in train, and all held-out rows."""
    train, *held_out = (
        [e.id.partition("-")[0] for e in split] for split in load_corpus(str(save_jsonl(path, records))).splits.values()
    )
    seen = set(train)
    return sum(name in seen for name in chain(*held_out)), sum(map(len, held_out))


@pytest.mark.parametrize("shuffled", [False, True])
def test_one_turn_histories_stay_together(tmp_path, shuffled):
    records = [
        {"id": f"{d}-{t}", "history": f"chat {d} turn {t}", "response": f"chat {d} turn {t + 1}"}
        for d in range(20)
        for t in range(5)
    ]
    assert count_leaks(tmp_path / "d.jsonl", Random(0).sample(records, 100) if shuffled else records) == (0, 20)


@pytest.mark.parametrize("with_ids", [False, True])
def test_near_duplicates_and_a_question_with_other_knowledge_stay_together(tmp_path, with_ids):
    variants = [
        ("When does {} open?", ""),
        ("when does {} OPEN", ""),
        ("When does {} open?", "A sign."),
        ("When does {} open?", "A map."),
    ]
    records = [
        {"id": f"{n}-{i}", "history": question.format(n), "knowledge": knowledge, "response": f"At {n}."}
        | ({"dialogue_id": f"{n}-{i}"} if with_ids else {})
        for n in range(50)
        for i, (question, knowledge) in enumerate(variants)
    ]
    assert count_leaks(tmp_path / "d.jsonl", Random(0).sample(records, 200)) == (0, 40)


def test_many_replies_to_one_prompt_stay_together(tmp_path):
    records = [
        {"id": f"{n}-{i}", "history": f"Task {n}?", "response": f"Reply {n} {i}."} for i in range(60) for n in range(10)
    ]
    assert count_leaks(tmp_path / "d.jsonl", records) == (0, 120)


@pytest.mark.parametrize(("window", "shuffled"), [(1, False), (3, True)])
def test_real_turns_without_ids(tmp_path, window, shuffled):
    examples = load_corpus(os.environ.get("OPENDIALKG_ARCHIVE") or pytest.skip("needs OPENDIALKG_ARCHIVE")).splits[
        "train"
    ][:20000]
    records = [
        {"id": e.id, "history": [turn.content for turn in e.history[-window:]], "response": e.response}
        for e in examples
    ]
    leaks, total = count_leaks(tmp_path / "d.jsonl", Random(0).sample(records, 20000) if shuffled else records)
    print(f"{leaks} of {total} held-out rows have their dialogue in train")
    assert leaks <= 0.02 * total and 3000 < total < 5000


def test_overlap_is_counted_in_the_output_the_metrics_and_the_report(tiny, tmp_path, negaposi, capsys):
    (data := tmp_path / "data").mkdir()
    records = [{"history": f"Who is {n}?", "response": f"It is {n}."} for n in range(14)]
    save_jsonl(data / "train.jsonl", records[:10]), save_jsonl(data / "test.jsonl", records[7:])
    run = run_training(tiny, tmp_path / "run", f"dataset.source={data}", "eval.max_examples=null")
    assert "Overlap: 3 of 7 examples in test" in capsys.readouterr().err
    assert json.loads((run / "metrics.json").read_text())["test"]["train_overlap"] == 3
    assert "3 of 7" in (run / "report.html").read_text()
    assert re.search(
        r"train_overlap +10\.00", negaposi("evaluate", run, "--data", data / "train.jsonl", "--output", tmp_path / "e")
    )
