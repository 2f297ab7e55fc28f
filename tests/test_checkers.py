"""Checkers that are models, against transformers' own outputs."""

import copy
import re

import pytest
import torch
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification, BertForTokenClassification, pipeline

from negaposi_recipe.data import demo
from negaposi_recipe.data.checkers import build_checker
from negaposi_recipe.nlp.segmentation import split_sentences
from negaposi_recipe.types import Example
from negaposi_recipe.utils.filesystem import read_json
from tests.support.runs import MINING, read_replies, run_training

REPLIES = [row["response"] for _, row in demo.build_splits()["valid"]]
EXAMPLES = [Example(str(n), "", "", knowledge=REPLIES[n - 2]) for n in range(len(REPLIES))]


def save_classifier(directory, model_class, labels, vocabulary):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    model_class(
        BertConfig(
            vocab_size=600,
            id2label=dict(enumerate(labels)),
            initializer_range=1.0,
            max_position_embeddings=128,
            **sizes,
        )
    ).save_pretrained(directory)
    tokenizer = copy.deepcopy(vocabulary)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def nli(tmp_path_factory, small_vocabulary):
    return save_classifier(
        tmp_path_factory.mktemp("nli"), BertForSequenceClassification, ["neutral", "ENTAILMENT"], small_vocabulary
    )


def test_an_nli_model_marks_the_sentences_that_are_not_entailed(nli):
    classify = pipeline("text-classification", nli)
    expected = [
        [
            span
            for span in split_sentences(reply)
            if classify({"text": e.knowledge, "text_pair": reply[slice(*span)]})["label"] == "neutral"
        ]
        for e, reply in zip(EXAMPLES, REPLIES, strict=True)
    ]
    assert build_checker(nli, "", [])(EXAMPLES, REPLIES) == expected and any(expected) and not all(expected)


def test_a_long_source_is_read_whole_in_windows(nli):
    source = " ".join(f"Word{n}" for n in range(300))
    windows = build_checker(nli, "", [])._split_source(source, 100)
    assert len(windows) > 3 and set(source.split()) <= {word for window in windows for word in window.split()}


def test_a_token_classifier_marks_its_flagged_tokens(tmp_path, small_vocabulary):
    name = save_classifier(tmp_path, BertForTokenClassification, ["supported", "hallucinated"], small_vocabulary)
    model, tokenizer, expected = (
        BertForTokenClassification.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
        [],
    )
    for example, reply in zip(EXAMPLES, REPLIES, strict=True):
        offsets = tokenizer(reply, return_offsets_mapping=True)["offset_mapping"]
        labels = model(**tokenizer(example.knowledge, reply, return_tensors="pt")).logits[0, -len(offsets) :].argmax(-1)
        expected.append([tuple(span) for span, label in zip(offsets, labels, strict=True) if label])
    assert build_checker(name, "", [])(EXAMPLES, REPLIES) == expected and any(expected)


def test_a_run_mines_with_one_checker_and_reports_another(tiny, tmp_path, nli):
    checker = "tests.support.checkers.mark_vowels"
    run = run_training(
        tiny,
        tmp_path,
        *MINING,
        f"mining.checker={nli}",
        f"eval.checkers=[{checker}]",
        "eval.max_examples=9",
        name="faithful",
    )
    flags = [bool(re.search("[ae]", prediction)) for _, prediction in read_replies(run)]
    assert read_json(run / "metrics.json")["test"][f"flagged/{checker}"] == pytest.approx(100 * sum(flags) / 9)
