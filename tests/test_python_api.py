"""`train` and `NegaPosiTrainer`."""

import os
import re
import socket
import subprocess
import sys

import datasets
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from negaposi_recipe import NegaPosiTrainer
from negaposi_recipe.api import train
from negaposi_recipe.data.chat_templates import DIALOGUE_TEMPLATE
from negaposi_recipe.loss import NegaPosiLoss
from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.filesystem import read_json
from tests.support.models import FAMILIES, compute_logits, save_model
from tests.support.reference import compute_three_pass_loss
from tests.support.runs import (
    LOOPBACK,
    PAIRS,
    ROOT,
    build_overrides,
    find_program,
    read_files,
    read_steps,
    run_training,
    save_jsonl,
)
from tests.support.trainer_script import train_adapter


@pytest.fixture(scope="module")
def llama(tmp_path_factory, small_vocabulary):
    return save_model(tmp_path_factory.mktemp("llama"), FAMILIES["llama3"], small_vocabulary)


def test_train_matches_the_recipe_on_a_file_and_resumes(tiny, tmp_path):
    overrides = dict(item.split("=") for item in build_overrides(tiny, tmp_path / "a", "eval.max_examples=2")) | {
        "optimizer.lr": 1e-5,
        "dropout": None,
    }
    train("suppress", overrides | {"max_steps": 2}, dataset=PAIRS)
    result = train("suppress", overrides, dataset=datasets.Dataset.from_list(PAIRS))
    expected = run_training(
        tiny,
        tmp_path / "b",
        f"dataset.source={save_jsonl(tmp_path / 'd.jsonl', PAIRS)}",
        "optimizer.lr=1e-5",
        "eval.max_examples=2",
        name="suppress",
    )
    assert result.metrics == {"test": read_json(expected / "metrics.json")["test"]}
    assert (result.model_directory / "model.safetensors").read_bytes() == (
        expected / "model/model.safetensors"
    ).read_bytes()

    files = read_files(result.output_directory)
    with pytest.raises(UserError, match="the training data"):
        train("suppress", overrides, dataset=PAIRS[3:])
    assert read_files(result.output_directory) == files
    splits = {"train": PAIRS[:5], "validation": PAIRS[5:8]}
    assert list(train("suppress", overrides | {"output_dir": tmp_path / "c"}, dataset=splits).metrics) == ["valid"]


@pytest.mark.parametrize(("batch_size", "accumulation_steps", "checkpointing"), [(4, 1, False), (1, 4, True)])
def test_the_trainer_matches_a_plain_loop_and_logs_the_terms(
    llama, tmp_path, batch_size, accumulation_steps, checkpointing
):
    trainer, reference = train_adapter(llama, tmp_path, batch_size, accumulation_steps, checkpointing)
    triplets, optimizer = trainer.train_dataset[:], torch.optim.SGD(reference.parameters(), 0.05)
    token_count = sum(len(triplet.positive) for triplet in triplets)
    for line in trainer.state.log_history[:2]:
        (loss := compute_three_pass_loss(reference, triplets, NegaPosiLoss()) / token_count).backward()
        optimizer.step(), optimizer.zero_grad()
        assert [line["loss"], line["loss_posi"] + 0.5 * line["loss_nega"]] == pytest.approx([loss.item()] * 2, rel=1e-4)
    torch.testing.assert_close(trainer.model.state_dict(), reference.state_dict(), atol=1e-5, rtol=0)
    expected = compute_three_pass_loss(reference, triplets, NegaPosiLoss()).item() / token_count
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(
        compute_logits(trainer.model), compute_logits(reference), atol=1e-3, rtol=0
    )  # it still runs alone
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == DIALOGUE_TEMPLATE


def test_the_trainers_default_loss_is_that_of_suppress(llama, tmp_path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama), AutoTokenizer.from_pretrained(llama)
    arguments = TrainingArguments(tmp_path / "trainer", max_steps=1, logging_steps=1, use_cpu=True)
    trainer = NegaPosiTrainer(model, arguments, train_dataset=PAIRS[:4], processing_class=tokenizer)
    trainer.train()
    overrides = {"base_model": llama, "output_dir": tmp_path / "recipe", "precision": "fp32", "eval.max_examples": 0}
    run = train("suppress", overrides, dataset={"train": PAIRS[:4]})
    keys = "loss", "loss_posi", "loss_nega", "loss_group"
    actual, expected = trainer.state.log_history[0], read_steps(run.output_directory)[0]
    assert [actual[key] for key in keys] == pytest.approx([expected[key] for key in keys], rel=1e-3)


def test_the_trainer_under_accelerates_launcher_matches_one_process(llama, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launcher = [
        find_program("accelerate"),
        "launch",
        "--multi_gpu",
        "--num_processes",
        "2",
        "--main_process_ip",
        "127.0.0.1",
        "--main_process_port",
        port,
    ]
    command = [*launcher, "-m", "tests.support.trainer_script", llama, tmp_path / "two", "1", "2"]
    subprocess.run(command, cwd=ROOT, env=os.environ | LOOPBACK, check=True, timeout=200)
    train_adapter(llama, tmp_path / "one", 4, 1)
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("two", "one")), atol=1e-5, rtol=0
    )


def test_the_readmes_example_runs(tmp_path, monkeypatch):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    monkeypatch.chdir(tmp_path)
    exec(program, names := {})
    assert AutoModelForCausalLM.from_pretrained(names["run"].model_directory) and read_steps(
        names["run"].output_directory
    )


def test_importing_the_package_loads_nothing_heavy():
    subprocess.run(
        [sys.executable, "-c", "import sys, negaposi_recipe; assert not {'torch', 'numpy'} & set(sys.modules)"],
        check=True,
    )
