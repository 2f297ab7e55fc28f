"""Runs stored by earlier releases. See fixtures/README.md."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.data.builder import build_dataset
from negaposi_recipe.recipe import run_recipe
from negaposi_recipe.utils.errors import UserError
from negaposi_recipe.utils.filesystem import read_json
from tests.support.models import compute_logits, load_decoder
from tests.support.runs import ROOT, read_files, read_losses, read_replies

RUN_NAMES = ["plain", "lora", "mining"]


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Extract the archive into the working directory, and return what the old release computed."""
    shutil.unpack_archive(ROOT / "tests/fixtures/format1.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def continue_run(stored, run, *overrides):
    run_recipe(load_config(stored["config"], [*stored["overrides"], f"output_dir={run}", *overrides]))
    return run


@pytest.mark.parametrize("name", RUN_NAMES)
def test_a_stopped_run_resumes_with_the_same_losses_and_weights(expected, name):
    run = continue_run(expected[name], Path(f"runs/{name}-stopped"))
    assert read_losses(run) == pytest.approx(expected[name]["losses"], rel=1e-5)
    torch.testing.assert_close(
        *(
            compute_logits(load_decoder(path / "model", "max_seq_len=256"))
            for path in (run, Path(f"runs/{name}-finished"))
        ),
        atol=1e-3,
        rtol=0,
    )


@pytest.mark.parametrize("name", ["plain", "lora"])
def test_a_finished_run_extends_into_the_next_epoch(expected, name, negaposi):
    negaposi("evaluate", run := Path(f"runs/{name}-finished"))  # rewrites run.json and config.yaml first
    continue_run(expected[name], run, "max_steps=32")
    assert read_losses(run) == pytest.approx(expected[name]["extended_losses"], rel=1e-4)


@pytest.mark.parametrize("name", RUN_NAMES)
def test_a_finished_run_opens_compares_generates_and_evaluates(expected, name, negaposi):
    run, output = Path(f"runs/{name}-finished"), Path("evaluation")
    files, metrics = read_files(run), json.loads((run / "metrics.json").read_text())["test"]
    assert f"{metrics['perplexity']:.2f}" in negaposi("compare", run, run)
    replies = negaposi("generate", run, "--input", "contexts.jsonl", "--temperature", "0.8")
    assert [json.loads(line)["prediction"] for line in replies.splitlines()] == expected[name]["replies"]
    negaposi("evaluate", run, "--output", output)
    assert read_replies(output) == read_replies(run)
    assert {key: read_json(output / "metrics.json")["test"][key] for key in metrics} == pytest.approx(metrics, rel=1e-4)
    assert "+0.00" in negaposi("compare", run, output, "--rescore")
    assert read_files(run) == files

    shutil.rmtree(run / "checkpoints")
    continue_run(expected[name], run)
    for path in (
        run / "model/model.safetensors",
        run / "log.jsonl",
        run / "generations/test.jsonl",
        run / "samples.json",
    ):
        assert path.read_bytes() == files[path]


@pytest.mark.parametrize(("name", "override"), [("lora", "loss.weight=2"), ("mining", "loss.nega=10")])
def test_a_changed_loss_does_not_resume(expected, name, override):
    with pytest.raises(UserError, match="Cannot resume"):
        continue_run(expected[name], Path(f"runs/{name}-stopped"), override)


def test_exported_triplets_read_back_as_the_same_tokens(expected):
    dataset = build_dataset(load_config("suppress", ["dataset.source=exported"]), Path("models/gpt2"))
    actual = [[t.prompt.tokens, t.positive, [[n.tokens, n.errors] for n in t.negatives]] for t in dataset]
    assert actual == json.loads(Path("exported_tokens.json").read_text())
