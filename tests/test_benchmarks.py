"""The benchmarks' peers compute what they claim to."""

import torch
from transformers import AutoModelForCausalLM

from benchmarks.implementations import collate_one_pass, compute_one_pass_loss, merge_conversations
from negaposi_recipe.data.tokenizer import ChatTokenizer
from negaposi_recipe.data.triplets import triplet_dataset
from negaposi_recipe.loss import NegaPosiLoss
from tests.support.reference import compute_three_pass_loss
from tests.support.runs import save_jsonl


def test_the_tuned_loop_has_the_loss_of_three_passes(tiny):
    model, loss = AutoModelForCausalLM.from_pretrained(tiny), NegaPosiLoss(1.1, 0.5, 0.8, 0.7)
    triplets = triplet_dataset(ChatTokenizer(tiny, 512), "demo", negatives=2)[:5]
    torch.testing.assert_close(
        compute_one_pass_loss(model, *collate_one_pass(triplets, loss)), compute_three_pass_loss(model, triplets, loss)
    )


def test_merged_conversations_label_every_reply(tiny, tmp_path):
    messages = [{"role": role, "content": f"Turn {n}."} for n, role in enumerate(["user", "assistant"] * 3)]
    triplets = triplet_dataset(
        ChatTokenizer(tiny, 512), str(save_jsonl(tmp_path / "d.jsonl", [{"messages": messages}]))
    )[:]
    (row,) = merge_conversations(triplets)
    assert [label for label in row["labels"] if label != -100] == [token for t in triplets for token in t.positive]
