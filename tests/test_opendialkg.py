"""The two formats on dialogues of our own, and on the real corpus where the environment names a copy."""

import csv
import hashlib
import json
import os

import py7zr
import pytest

from negaposi_recipe.data import opendialkg
from negaposi_recipe.data.sources import load_corpus
from negaposi_recipe.metrics.overlap import compute_f1, count_words
from negaposi_recipe.types import Message
from negaposi_recipe.utils.errors import UserError
from tests.support.server import serve_http


def get_corpus_path(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} does not name a copy of the corpus")


@pytest.fixture
def archive(tmp_path, monkeypatch):
    monkeypatch.setenv("NEGAPOSI_HOME", str(tmp_path / "home"))
    dialogue = [["Who wrote Tin Loom?", []], [" ", []], ["Ann did. ", [["Ann", "~written_by/rel", "Tin Loom"]]]]
    lines = [{}, *[{"kg": {"Later": [["Later", "leak/rel", "turn"]]}, "dialog": dialogue}] * 2403]
    with py7zr.SevenZipFile(path := tmp_path / "data.7z", "w") as packed:
        packed.writestr("\n".join(map(json.dumps, lines)), "data.json")
    return path


def test_earls_format(archive):
    corpus = load_corpus(str(archive))
    sizes = {name: len(split) for name, split in corpus.splits.items()}
    assert sizes == {"train": 3, "valid": 1200, "test_seen": 600, "test_unseen": 600}
    example = corpus.splits["train"][0]
    assert example.history == (Message("user", "Who wrote Tin Loom?"),)
    assert (example.knowledge, example.response) == ("Tin Loom written by Ann", "Ann did.")


def test_it_is_downloaded_once_checked_and_its_licence_shown(archive, monkeypatch, capsys):
    answers = [(404, {}, b""), (200, {}, b"something else"), (200, {}, archive.read_bytes())]
    with serve_http(lambda path: answers.pop(0)) as (address, requested_paths):
        monkeypatch.setattr(opendialkg, "URL", f"{address}/data.7z")
        monkeypatch.setattr(opendialkg, "SHA256", hashlib.sha256(archive.read_bytes()).hexdigest())
        for problem in "Could not download", "expected hash":
            with pytest.raises(UserError, match=f"(?s){problem}.*dataset.source"):
                load_corpus("opendialkg")
        assert load_corpus("opendialkg") == load_corpus("opendialkg") == load_corpus(str(archive))
    assert len(requested_paths) == 3
    shown = capsys.readouterr().err
    assert "CC BY-NC 4.0" in shown and "100%" in shown


def test_the_official_format(tmp_path):
    def make_message(sender, message):
        return {"type": "chat", "sender": sender, "message": message}

    def make_action(sender, action, **metadata):
        return {"type": "action", "sender": sender, "action_id": action, "metadata": metadata}

    messages = [
        *(make_message("user", "Hi. "), make_message("user", "Who wrote Tin Loom?")),
        make_action("assistant", "kgwalk/choose_path", path=[0.5, [["Tin Loom", "written_by", "Ann"]], "rendered"]),
        make_action("user", "meta_thread/send_meta_message", text="Are you there?"),
        *(make_message("assistant", " Ann."), make_message("user", "Thanks.")),
        make_action("user", "kgwalk/choose_path", path=[0.1, [["Never", "is", "used"]], "rendered"]),
    ]
    with (tmp_path / "opendialkg.csv").open("w", newline="") as file:
        rows = [[json.dumps(some), "{}", "{}"] for some in (messages, messages[:1], [])]
        csv.writer(file).writerows([["Messages", "User Rating", "Assistant Rating"], *rows])
    corpus = load_corpus(str(tmp_path / "opendialkg.csv"))
    assert [(e.history[-1].content, e.knowledge, e.response) for e in corpus.splits["train"]] == [
        ("Hi. Who wrote Tin Loom?", "Tin Loom written by Ann", "Ann."),
        ("Ann.", "", "Thanks."),
    ]
    assert corpus.skipped["dialogues with fewer than two turns"] == 2


def test_the_real_archives_counts():
    splits = load_corpus(get_corpus_path("OPENDIALKG_ARCHIVE")).splits
    assert {name: (len(split), sum(bool(e.triples) for e in split)) for name, split in splits.items()} == {
        "train": (62401, 22643),
        "valid": (7724, 3481),
        "test_seen": (3533, 1444),
        "test_unseen": (3646, 1389),
    }
    test = splits["test_seen"] + splits["test_unseen"]
    assert sum(compute_f1(count_words(e.response), count_words(e.knowledge)) for e in test) / len(
        test
    ) == pytest.approx(0.11, abs=0.015)


def test_the_real_csvs_unseen_split_shares_no_head_with_train():
    splits = load_corpus(path := get_corpus_path("OPENDIALKG_CSV")).splits
    with open(path, encoding="utf-8", newline="") as file:
        dialogues = [json.loads(row["Messages"]) for row in csv.DictReader(file)]
    ids = {name: {int(example.dialogue_id) for example in split} for name, split in splits.items()}

    def list_heads(split):
        """Of the paths that a message follows."""
        return {
            triple[0]
            for dialogue in (dialogues[n] for n in ids[split])
            for i, action in enumerate(dialogue)
            if any(m["type"] == "chat" and m["sender"] == action["sender"] for m in dialogue[i:])
            for triple in action.get("metadata", {}).get("path", [0, []])[1]
        }

    assert list_heads("test_unseen") and not list_heads("test_unseen") & list_heads("train")
    assert list_heads("test_seen") & list_heads("train")
    assert sum(map(len, ids.values())) == len(set.union(*ids.values())) > 0.9 * len(dialogues)
    assert len(ids["train"]) > 0.75 * len(dialogues)
    assert splits != load_corpus(path, seed=1).splits
