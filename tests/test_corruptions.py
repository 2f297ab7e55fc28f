import re
from random import Random

import pytest

from negaposi_recipe.data.corruptions import EntitySwap, SentenceSwap
from negaposi_recipe.data.triplets import triplet_dataset
from negaposi_recipe.nlp import analysis
from negaposi_recipe.types import Example, build_history, verbalize_triples
from negaposi_recipe.utils.errors import UserError
from tests.support.runs import ROOT, save_jsonl


def make_example(name, response, *triples):
    return Example(name, name, response, build_history(["Hi"]), None, verbalize_triples(triples), triples)


def list_marked_texts(negative):
    return [negative.text[start:end] for start, end in negative.spans]


@pytest.mark.parametrize("name", ["sentence", "entity", "span"])
def test_corruptions_are_exact_seeded_fresh_and_from_the_training_split(tokenizer, name):
    train = triplet_dataset(tokenizer, "demo", name)
    valid = train.get_validation_dataset()
    known = "\n".join(e.response for e in train.examples).lower()
    first = valid[:]
    assert sum(bool(triplet.negatives) for triplet in first) > len(first) * 0.6
    for source, triplet in zip(valid.examples, first, strict=True):
        for branch in triplet.negatives:
            text, spans = branch.negative[:2]
            edges = [0, *(edge for span in spans for edge in span), len(text)]
            kept = "(.+)".join(re.escape(text[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True))
            replaced = re.fullmatch(kept, source.response).groups()
            assert all(old != new for old, new in zip(replaced, list_marked_texts(branch.negative), strict=True))
            assert all(piece.lower().rstrip(".") in known for piece in list_marked_texts(branch.negative))
    assert valid[:] == first
    assert triplet_dataset(tokenizer, "demo", name, seed=1).get_validation_dataset()[:] != first
    assert [valid.get_triplet(index, epoch=1) for index in range(len(valid))] != first


def test_a_sentence_or_clause_is_swapped_and_initials_end_no_sentence():
    swap = SentenceSwap()
    target = make_example("a", "It is by Dr. J. K. Tessick, and it sold well. Read it!")
    swap.prepare([target, make_example("b", "The soup is cold.")], [])
    assert {swap(target, Random(seed)).text for seed in range(30)} == {
        "The soup is cold, and it sold well. Read it!",
        "It is by Dr. J. K. Tessick, the soup is cold. Read it!",
        "It is by Dr. J. K. Tessick, and it sold well. The soup is cold.",
    }
    swap.prepare([target], [])
    assert swap(target, Random(0)) is None


def test_every_entity_is_swapped_for_its_own_kind_with_the_triples_help():
    swap = EntitySwap("en_core_web_sm")
    target = make_example(
        "a", "Try nothing to declare, by Odile Varnock.", ("Nothing to Declare", "written_by", "Odile Varnock")
    )
    other = make_example(
        "b", "Petra Tessick wrote out of salt.", ("Out of Salt (novel)", "written_by", "Petra Tessick")
    )
    swap.prepare([target, other, plain := make_example("c", "You are welcome.")], [])
    assert swap(target, Random(0)).text == "Try out of salt, by Petra Tessick."
    assert swap(plain, Random(0)) is None


def test_a_second_start_analyses_nothing(tokenizer, monkeypatch):
    first = triplet_dataset(tokenizer, "demo", "span")[:5]
    monkeypatch.setattr(analysis, "load_spacy", None)
    assert triplet_dataset(tokenizer, "demo", "span")[:5] == first
    with pytest.raises(TypeError):
        analysis.analyze_texts(["This is a text that is not in the cache."], "phrases", "en_core_web_sm")


@pytest.mark.parametrize(
    "reply", ["Je ne sais pas qui a écrit ce livre, mais il est très bien.", "その本は面白いです。"]
)
def test_another_language_is_refused_where_spacy_is_needed(tokenizer, tmp_path, reply):
    source = save_jsonl(tmp_path / "d.jsonl", [{"history": [str(n)], "response": reply} for n in range(3)])
    with pytest.raises(UserError, match="spacy_model"):
        triplet_dataset(tokenizer, str(source), "entity")
    assert len(triplet_dataset(tokenizer, str(source), "sentence")) == 3


def test_the_guides_own_corruption(negaposi, tiny, tmp_path, monkeypatch):
    guide = (ROOT / "docs/objectives.md").read_text()
    (tmp_path / "my_corruptions.py").write_text(re.search(r"```python\n(# my_corruptions.py.*?)```", guide, re.S)[1])
    save_jsonl(tmp_path / "d.jsonl", [{"history": ["When?"], "response": "We open at 9 daily."}])
    monkeypatch.chdir(tmp_path)
    setting = re.search(r"dataset\.corruption=my_corruptions\S+", guide)[0]
    shown = negaposi("triplets", "--config", "suppress", f"base_model={tiny}", "dataset.source=d.jsonl", setting)
    assert re.search(r"- We open at \[\[1\d\]\] daily\.", shown)


def test_a_corruption_that_returns_nonsense_is_named(tokenizer):
    with pytest.raises(UserError, match=r"dataset\.corruption must return"):
        triplet_dataset(tokenizer, "demo", lambda example, rng: 5)[0]
