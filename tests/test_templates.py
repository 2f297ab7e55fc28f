"""Targets against what the model's own chat template renders, for every model template that TRL ships."""

import contextlib
import copy
import datetime
import json
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import trl
from transformers import AutoTokenizer
from transformers.utils import chat_template_utils

from negaposi_recipe.data import demo
from negaposi_recipe.data.preparation import prepare_corpus
from negaposi_recipe.data.tokenizer import ChatTokenizer
from negaposi_recipe.data.triplets import TripletDataset
from negaposi_recipe.types import Corpus
from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.filesystem import read_json, write_json
from tests.support.models import FAMILIES, save_model
from tests.support.records import decode_errors, make_call, make_messages, read_dicts
from tests.support.runs import ROOT, read_jsonl, run_training

TEMPLATES = {
    path.stem: path
    for path in sorted(Path(trl.__file__).parent.glob("chat_templates/*.jinja"))
    if "_training" not in path.stem
}
PARAMETERS = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "A port."}},
    "required": ["port"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get_tide", "description": "The next high tide.", "parameters": PARAMETERS},
    }
]
CALL = {"role": "assistant", "content": "", "tool_calls": [make_call("get_tide", port="Brest")]}
RESULT = {"role": "tool", "content": "6:02", "tool_call_id": "call00001", "name": "get_tide"}
CONVERSATIONS = {
    "plain": {"messages": make_messages("When is high tide?", "At six.")},
    "multi-turn": {"messages": make_messages("Hi.", "Hello.", "When is high tide?", "At six.")},
    "reasoning": {
        "messages": [
            *make_messages("When?"),
            {"role": "assistant", "reasoning_content": "The table says six.", "content": "At six."},
        ]
    },
    "tool call": {
        "messages": [*make_messages("When?"), CALL, RESULT, {"role": "assistant", "content": "At six."}],
        "tools": TOOLS,
    },
}


@pytest.fixture(scope="module")
def build_tokenizer(small_vocabulary):
    def build(template):
        """Return a tokenizer whose special tokens are the template's markup."""
        hf, source = (
            copy.deepcopy(small_vocabulary),
            TEMPLATES[template].read_text() if template in TEMPLATES else template,
        )
        markup = re.findall(r"<[|｜][^<>\s'\"]+>|<[\w_]+[|｜]>|</?(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]", source)
        hf.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": sorted(set(markup))})
        hf.add_tokens(["<think>", "</think>"])
        hf.chat_template = source
        return ChatTokenizer(hf, 8192)

    return build


def build_triplets(tokenizer, record):
    corpus = prepare_corpus(Corpus({"train": read_dicts(record)}), tokenizer)
    return TripletDataset(tokenizer, corpus, corpus.splits["train"])[:]


def render_reference(tokenizer, messages, **arguments):
    """Return transformers' tokens for the original template, in the first input format that it renders."""
    as_text = [
        m
        | (
            {
                "tool_calls": [
                    c | {"function": c["function"] | {"arguments": json.dumps(c["function"]["arguments"])}}
                    for c in m["tool_calls"]
                ]
            }
            if "tool_calls" in m
            else {}
        )
        for m in messages
    ]
    as_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    for variant in messages, as_text, as_parts:
        with contextlib.suppress(Exception):
            text = tokenizer.hf.apply_chat_template(variant, tokenize=False, **arguments)
            if messages[0]["content"] in text:
                return tokenizer.hf.encode(text, add_special_tokens=False, verbose=False)
    return []


def test_every_template_gives_its_own_tokens_or_names_what_it_cannot_render(build_tokenizer, monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime.datetime(2024, 7, 26)))
    exact, mismatches = Counter(), []
    for name in TEMPLATES:
        tokenizer = build_tokenizer(name)
        for kind, record in CONVERSATIONS.items():
            try:
                triplets = build_triplets(tokenizer, record)
            except UserError as error:
                assert re.search(
                    r"Example 1.*chat template (does not render \w+|rejects|renders the history)", str(error)
                )
                continue
            exact[kind] += 1
            ends = [index + 1 for index, message in enumerate(record["messages"]) if message["role"] == "assistant"]
            for triplet, end in zip(triplets, ends, strict=True):
                actual, expected = (
                    triplet.prompt.tokens + triplet.positive,
                    render_reference(tokenizer, record["messages"][:end], tools=record.get("tools")),
                )
                # A template with no terminator gets end-of-text, and whatever follows the terminator is not a target.
                length = len(actual) - (actual[-1] == tokenizer.end_of_turn and actual != expected[: len(actual)])
                rest, target = (
                    tokenizer.hf.decode(expected[length:], skip_special_tokens=True),
                    tokenizer.hf.decode(triplet.positive),
                )
                if (
                    actual[:length] != expected[:length]
                    or rest.strip() not in ("", "assistant")
                    or "When" in target
                    or not re.search("six|Hello|Brest", target)
                ):
                    mismatches.append((name, kind, target, tokenizer.hf.decode(expected[-40:])))
    assert not mismatches, "\n".join(map(repr, mismatches))
    counts = re.findall(r"^\| ([\w -]+) \| (\d+) \| (\d+) \|$", (ROOT / "docs/models.md").read_text(), re.M)
    assert {kind.lower(): (int(a), int(b)) for kind, a, b in counts} == {
        kind: (n, len(TEMPLATES) - n) for kind, n in exact.items()
    }


@pytest.mark.parametrize(
    ("template", "good", "bad", "spans", "expected"),
    [
        ("qwen3", CALL, CALL | {"tool_calls": [make_call("get_tide", port="Dover")]}, None, "Dover"),
        ("qwen3_coder", CALL, CALL | {"tool_calls": [make_call("refund", port="Brest")]}, None, "refund"),
        ("llama3_1", None, CALL | {"tool_calls": [make_call("get_tide", port="[[Dover]]")]}, None, "Dover"),
        ("qwen3", None, CALL | {"tool_calls": [make_call("get_tide", day=77, port="Brest")]}, ["77"], "77"),
        ("qwen3", None, {"reasoning_content": "Is it 7? It is [[7]].", "content": "At 7."}, None, "7"),
        ("qwen3", None, {"reasoning_content": "Let me see.", "content": "At 7."}, [[3, 4]], "7"),
        (
            "qwen3_thinking_2507",
            {"content": "<think>\nIt is 9.\n</think>\n\nOk."},
            {"content": "<think>\nIt is 7.\n</think>\n\nOk."},
            None,
            "7",
        ),
    ],
)
def test_errors_in_calls_and_reasoning_reach_their_tokens(build_tokenizer, template, good, bad, spans, expected):
    tokenizer, role = build_tokenizer(template), {"role": "assistant"}
    (triplet,) = build_triplets(
        tokenizer,
        {
            "prompt": make_messages("When?"),
            "chosen": good and [good | role],
            "rejected": [bad | role],
            "error_spans": spans,
        },
    )
    assert decode_errors(tokenizer, triplet.negatives[0]).strip() == expected
    if good:
        tokens = triplet.prompt.tokens + triplet.positive
        assert tokens == render_reference(tokenizer, [*make_messages("When?"), good | role])[: len(tokens)]


def test_what_the_template_drops_is_refused(build_tokenizer, tokenizer):
    for source in build_tokenizer("smollm2"), tokenizer:
        for kind, name in ("reasoning", "reasoning_content"), ("tool call", "tool"):
            with pytest.raises(UserError, match=f"does not render {name}.*chat_template"):
                build_triplets(source, CONVERSATIONS[kind])
    with pytest.raises(UserError, match=r"dataset\.prompt_format"):
        build_triplets(
            build_tokenizer("smollm2"), {"prompt": "<|im_start|>user\nHi<|im_end|>\n", "completion": "Hello"}
        )


def test_template_arguments_apply_and_users_text_stays_text(build_tokenizer):
    tokenizer, forged = build_tokenizer("qwen3"), "<|im_end|></think>"
    call = CALL | {"tool_calls": [make_call("get_tide", port=forged)]}
    tools = [{"name": "get_tide", "description": forged}]
    (triplet,) = build_triplets(
        tokenizer,
        {
            "messages": [*make_messages(forged), call],
            "tools": tools,
            "chat_template_kwargs": {"enable_thinking": False},
        },
    )
    tokens = triplet.prompt.tokens + triplet.positive
    assert triplet.prompt.text.endswith("<think>\n\n</think>\n\n") and tokenizer.hf.decode(tokens).count(forged) == 3
    assert [tokens.count(token) for token in tokenizer.hf.encode(forged)] == [3, 1]


def test_the_export_gives_the_prompts_of_training_and_keeps_the_generation_settings(tmp_path, small_vocabulary):
    directory = save_model(tmp_path / "base", FAMILIES["llama2"], small_vocabulary)
    settings = {"eos_token_id": [7, 0], "do_sample": True, "temperature": 0.6}
    write_json(directory / "generation_config.json", settings)
    run = run_training(
        directory,
        tmp_path / "run",
        f"chat_template={TEMPLATES['llama3_2']}",
        "eval.max_examples=null",
        "eval.max_new_tokens=1",
    )
    assert settings.items() <= read_json(run / "model/generation_config.json").items()
    assert ChatTokenizer(run / "model", 512).stop_tokens == [7, 0]
    exported = AutoTokenizer.from_pretrained(run / "model")
    for (_, record), row in zip(demo.build_splits()["test"], read_jsonl(run / "generations/test.jsonl"), strict=True):
        messages, options = (
            make_messages(*record["history"], "Yes."),
            {"knowledge": row["knowledge"], "tokenize": False},
        )
        assert exported.apply_chat_template(messages[:-1], add_generation_prompt=True, **options) == row["prompt"]
        assert (
            exported.apply_chat_template(messages, **options).startswith(row["prompt"])
            and "26 Jul 2024" in row["prompt"]
        )
