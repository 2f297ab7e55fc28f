"""The order of examples, worker processes and microbatches."""

import math
import os
import signal
from itertools import accumulate, chain, pairwise
from random import Random

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.data import demo
from negaposi_recipe.data.chat_templates import DIALOGUE_TEMPLATE
from negaposi_recipe.data.records import RecordReader
from negaposi_recipe.data.tokenizer import ChatTokenizer
from negaposi_recipe.distributed import DistributedContext
from negaposi_recipe.training.defaults import resolve_defaults
from negaposi_recipe.training.engine import Engine
from negaposi_recipe.training.sampler import DistributedBatchSampler, group_by_prefix
from negaposi_recipe.types import Prompt, TokenizedNegative, Triplet
from tests.support.runs import (
    MINING,
    build_overrides,
    count_logged_steps,
    read_steps,
    read_weights,
    run_training,
    save_jsonl,
    start_tune,
    wait_for_exit,
    wait_until,
)

CONTEXT = DistributedContext(torch.device("cpu"))


@given(st.lists(st.integers(1, 12), min_size=1, max_size=30), st.integers(1, 10), st.integers(0, 2))
def test_an_epoch_has_every_example_once_and_keeps_groups_together(sizes, batch_size, epoch):
    groups = [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]
    sampler = DistributedBatchSampler(groups, 0, batch_size, CONTEXT)
    steps = [sampler.get_indices(epoch * sampler.steps_per_epoch + step) for step in range(sampler.steps_per_epoch)]
    assert sorted(chain(*steps)) == list(range(sum(sizes))) and len(steps) == math.ceil(sum(sizes) / batch_size)
    assert all(0 < len(indices) < 2 * batch_size for indices in steps)
    split = [g for g in groups if len(g) <= batch_size and not any(set(g) <= set(indices) for indices in steps)]
    assert all(steps[-1][-1] in group for group in split)


def test_single_examples_keep_the_order_of_a_seeded_permutation():
    sampler = DistributedBatchSampler([[i] for i in range(50)], 3, 16, CONTEXT)
    order = np.random.default_rng([3, 1]).permutation(50).tolist()
    assert [sampler.get_indices(step) for step in range(4, 8)] == [order[i : i + 16] for i in range(0, 50, 16)]


@pytest.mark.parametrize("reply_counts", [[8], [3, 7, 8, 11]])
def test_an_epoch_of_conversations_computes_each_about_once(tiny, tmp_path, reply_counts):
    rng, replies = Random(0), [row["response"] for _, row in demo.build_splits()["train"]]
    conversations = [
        [
            {"role": ("user", "assistant")[i % 2], "content": rng.choice(replies)[:30]}
            for i in range(2 * rng.choice(reply_counts))
        ]
        for _ in range(24)
    ]
    save_jsonl(tmp_path / "train.jsonl", [{"messages": messages} for messages in conversations])
    tokenizer = ChatTokenizer(tiny, 512)
    expected = sum(
        len(tokenizer.hf.apply_chat_template(c, chat_template=DIALOGUE_TEMPLATE)["input_ids"]) for c in conversations
    )

    def count_tokens(grouped):
        overrides = f"dataset.source={tmp_path}", "max_steps=null", "batch_size=16", f"group_by_prefix={grouped}"
        return sum(
            line["tokens"] for line in read_steps(run_training(tiny, tmp_path / grouped, *overrides, name="sft"))
        )

    assert 0.9 * expected < count_tokens("auto") < 1.05 * expected < count_tokens("false") / 2


def test_replies_to_one_prompt_share_a_group():
    records = [{"history": [f"Who is {n % 3}?"], "response": f"It is {n}."} for n in range(9)]
    examples = RecordReader().read_examples(("here", record) for record in records)
    assert group_by_prefix(examples) == [[0, 3, 6], [1, 4, 7], [2, 5, 8]]


def test_workers_give_the_same_run_with_mining(tiny, tmp_path, uneven_data):
    overrides = *uneven_data, *MINING, "batch_size=1", "max_steps=20"
    runs = [run_training(tiny, tmp_path / str(count), *overrides, f"dataloader_workers={count}") for count in (0, 2)]
    torch.testing.assert_close(*map(read_weights, runs), atol=0, rtol=0)


def test_workers_survive_ctrl_c_until_the_save_and_exit_with_a_killed_run(tiny, tmp_path):
    arguments = build_overrides(tiny, tmp_path, "max_steps=100000", "dataloader_workers=2")
    for number in signal.SIGINT, signal.SIGKILL:
        process, target = start_tune("ours", *arguments, start_new_session=True), count_logged_steps(tmp_path) + 5
        wait_until(lambda target=target: count_logged_steps(tmp_path) >= target, process)
        workers = psutil.Process(process.pid).children()
        os.killpg(process.pid, number) if number == signal.SIGINT else process.kill()
        # The workers hold the output pipe, so this returns only after they have exited.
        output = wait_for_exit(process, 130 if number == signal.SIGINT else -number)
        assert len(workers) >= 2 and ("Saved step" if number == signal.SIGINT else "Resuming") in output


def test_memory_follows_tokens_per_pass_for_a_record_with_100_negatives(tiny):
    rng = Random(0)
    negatives = [TokenizedNegative(rng.choices(range(600), k=150), [True] * 150) for _ in range(100)]
    triplet = Triplet(Prompt("", rng.choices(range(600), k=100), ()), [1, 2], negatives)

    def measure_step(tokens_per_pass):
        config = resolve_defaults(
            load_config("suppress", [f"tokens_per_pass={tokens_per_pass}", "precision=fp32", "dropout=0"]),
            tiny,
            CONTEXT.device,
        )
        engine = Engine(config, tiny, CONTEXT, 1)
        with torch.profiler.profile(profile_memory=True) as profiler:
            metrics = engine.train_step(engine.collate([triplet]), 1)()
        events = sorted(profiler.events(), key=lambda event: event.time_range.start)
        return max(accumulate(event.self_cpu_memory_usage for event in events)), [metrics["loss"], metrics["grad_norm"]]

    (small, actual), (large, expected) = measure_step(1000), measure_step(20000)
    assert small < large / 6 and actual == pytest.approx(expected, rel=1e-4)
