"""Negatives from the model's own replies."""

import re

import pytest
import torch

from negaposi_recipe.data.checkers import build_checker
from negaposi_recipe.nlp.support import find_first_wrong_span, find_unsupported_entities
from negaposi_recipe.types import Example, build_history
from negaposi_recipe.utils.errors import UserError
from tests.support.runs import PAIRS, ROOT, read_jsonl, read_steps, read_weights, run_training, save_jsonl

QUICK = "mining.every_n_steps=5", "mining.max_new_tokens=8", "lr_scheduler=null"
VOWELS = *QUICK, "mining.checker=tests.support.checkers.mark_vowels"


@pytest.mark.parametrize(
    ("name", "rest"),
    [
        ("Bo Marsh", "Bo Marsh"),
        ("Ann Marsh", "Marsh"),
        ("ANN-Lea", "a"),
        ("The Tin Spoon", "Spoon"),
        ("the Ann Marsh", "Marsh"),
        ("an Ann Marsh", "Marsh"),
        ("Ann Le", ""),  # cut short, so what comes next is wrong
        ("Oom", "Oom"),  # the middle of a word does not count
    ],
)
def test_a_name_is_wrong_from_where_it_leaves_the_context(name, rest):
    start, end = find_first_wrong_span(text := f"By {name}.", (3, 3 + len(name)), "The Tin Loom written by Ann Lee")
    assert (text[start:-1], end - start) == (rest, min(1, len(rest)))


@pytest.mark.parametrize("span", [(3, 16), (7, 16)], ids=["spaCy took the article", "spaCy left it"])
@pytest.mark.parametrize(("context", "marked"), [("the film Dune", "The G"), ("The Tin Loom", "G")])
def test_a_titles_article_is_wrong_too_where_the_context_has_no_such_title(span, context, marked):
    start, end = find_first_wrong_span(text := "In The Glass Key.", span, context)
    assert text[start:end] == marked


@pytest.mark.parametrize(
    ("name", "is_supported"),
    [("a Space Opera", True), ("Ann Lee's", True), ("Ann Lee and Bo Marsh", True), ("Ann Lee and Bo Lee", False)],
)
def test_an_article_or_a_conjunction_does_not_make_a_name_new(name, is_supported):
    spans = find_unsupported_entities(name, [(0, len(name), "PERSON")], "Bo Marsh and Ann Lee write space opera.")
    assert spans == ([] if is_supported else [(0, len(name))])


def test_the_default_checker_spares_what_the_context_or_the_good_reply_names():
    example = Example(
        "1", "1", "It was filmed in Paris.", build_history(["Who is in it?"]), knowledge="starring Tom Hanks"
    )
    replies = ["It stars Tom Hanks, and it is set in Paris.", "It stars Tom Cruise, and it is set in London.", ""]
    errors = build_checker("entities", "en_core_web_sm", [example])([example] * 3, replies)
    assert errors == [[], [(13, 14), (38, 39)], []]


def test_of_two_joined_names_the_new_one_is_marked():
    example = Example("1", "1", "Yes.", build_history(["Who is in it?"]), knowledge="starring Tom Hanks")
    checker = build_checker("entities", "en_core_web_sm", [example])
    joined = checker.nlp.make_doc(reply := "It stars Tom Hanks and Meg Ryan.")
    joined.ents = [joined.char_span(9, 31, "PERSON")]  # spaCy's recogniser keeps what is already set
    checker.nlp.make_doc = lambda _: joined
    try:
        assert checker([example], [reply]) == [[(23, 24)]]
    finally:
        del checker.nlp.make_doc


def test_a_small_dataset_is_mined_within_its_one_epoch(tiny, tmp_path):
    settings = (
        "mining.checker=tests.support.checkers.mark_vowels",
        "mining.max_new_tokens=8",
        "max_steps=null",
        "batch_size=48",
    )
    run = run_training(tiny, tmp_path / "run", *settings, name="faithful")
    assert [line["loss_nega"] > 0 for line in read_steps(run)] == [False] * 2 + [True] * 6


def test_the_model_stops_saying_what_the_checker_marks(tiny, tmp_path):
    def count_marked_replies(samples):
        settings = "max_steps=120", "optimizer.lr=1e-2", "eval.max_examples=30", "eval.max_new_tokens=16"
        mining = "mining.checker=tests.support.checkers.WordChecker", f"mining.samples={samples}"
        run = run_training(tiny, tmp_path / str(samples), *QUICK, *settings, *mining, name="faithful")
        replies = [row["prediction"] for row in read_jsonl(run / "generations/test.jsonl") if row["knowledge"]]
        return sum(bool(re.search(r"\bis\b", reply)) for reply in replies)

    assert count_marked_replies(4) < count_marked_replies(0) / 2


@pytest.mark.parametrize("extra", [(), ("lora.rank=2", "lora.quantize=true")], ids=["full", "qlora"])
def test_a_run_resumed_between_two_rounds_of_mining_ends_on_the_same_bits(tiny, tmp_path, extra):
    straight = run_training(tiny, tmp_path / "straight", *VOWELS, *extra, "max_steps=13", name="faithful")
    for length in 7, 13:
        resumed = run_training(tiny, tmp_path / "resumed", *VOWELS, *extra, f"max_steps={length}", name="faithful")
    torch.testing.assert_close(read_weights(resumed), read_weights(straight), atol=0, rtol=0)
    assert [line["loss_nega"] > 0 for line in read_steps(resumed)] == [False] * 5 + [True] * 8


def test_mistakes_are_named_before_training(tiny, tmp_path):
    pairs = save_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    for setting, message in (
        (f"dataset.source={pairs}", "no training record has any"),
        ("mining.checker=entity", "must be entities"),
        ("mining.checker=tests.support.checkers.mark_out_of_range", "ranges that lie in it"),
        ("loss.error=0.8", r"(?s)its own mistakes.*loss\.error=0"),
    ):
        with pytest.raises(UserError, match=message):
            run_training(tiny, tmp_path / "run", setting, name="faithful")
    assert not (tmp_path / "run/log.jsonl").exists()


def test_the_guides_checker_runs_and_a_change_to_it_stops_a_resume(tiny, tmp_path, monkeypatch):
    (code,) = re.findall(r"# my_checkers.py\n(.*?)```", (ROOT / "docs/objectives.md").read_text(), re.S)
    (tmp_path / "my_checkers.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    settings = *QUICK, "mining.checker=my_checkers.new_numbers"
    run_training(tiny, tmp_path / "run", *settings, "max_steps=6", name="faithful")

    import my_checkers

    example = Example("1", "1", "At 9.", knowledge="opens at 9")
    assert my_checkers.new_numbers([example] * 2, ["At 9.", "At 19."]) == [[], [(3, 5)]]
    monkeypatch.setattr(my_checkers, "new_numbers", lambda examples, replies: [[(0, 1)] for _ in replies])
    with pytest.raises(UserError, match=r"what mining\.checker marks"):
        run_training(tiny, tmp_path / "run", *settings, "max_steps=7", name="faithful")
