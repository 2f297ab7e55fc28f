"""Starting runs, and reading what they write."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.recipe import run_recipe

ROOT = Path(__file__).parent.parent.parent
PAIRS = [{"prompt": f"Question {n}:", "chosen": " It is Ann.", "rejected": " It is Bo."} for n in range(20)]
COSINE = (
    "lr_scheduler=torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup",
    "lr_scheduler.num_warmup_steps=1",
)
MINING = (
    *("mining.samples=2", "mining.every_n_steps=3", "mining.max_new_tokens=5"),
    *("mining.checker=tests.support.checkers.mark_vowels", "teach_rejected=true"),
)
LOOPBACK = {"GLOO_SOCKET_IFNAME": next(name for _, name in socket.if_nameindex() if name.startswith("lo"))}


def save_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def build_overrides(model, output, *overrides):
    defaults = [
        "dataset.source=demo",
        "batch_size=4",
        "max_steps=4",
        "optimizer.lr=3e-3",
        "precision=fp32",
        "device=cpu",
    ]
    limits = ["validation.max_examples=6", "eval.max_examples=0", "eval.max_new_tokens=8", "eval.base_model=false"]
    return [f"base_model={model}", f"output_dir={output}", *defaults, *limits, *overrides]


def run_training(model, output, *overrides, name="ours"):
    """Run the whole recipe in this process."""
    run_recipe(load_config(name, build_overrides(model, output, *overrides)))
    return output


def find_program(name):
    return shutil.which(name, path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def start_tune(*arguments, launcher=(), env=None, **options):
    """Start a real `tune run` process."""
    command = [
        find_program("tune"),
        "run",
        *launcher,
        "negaposi_recipe",
        "--config",
        *arguments,
    ]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(list(map(str, command)), env=os.environ | (env or {}), **output, **options)


def wait_for_exit(process, code=0):
    output, _ = process.communicate(timeout=240)
    assert process.returncode == code, output
    return output


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.0005)


def count_logged_steps(run):
    path = run / "log.jsonl"
    return path.read_text().count('"seconds"') if path.exists() else 0


def read_weights(run):
    return load_file(run / "model/model.safetensors")


def read_steps(run):
    return [line for line in read_jsonl(run / "log.jsonl") if "loss" in line]


def read_losses(run):
    return [line.get("loss", line.get("valid_loss")) for line in read_jsonl(run / "log.jsonl")]


def read_replies(run):
    return [(row["id"], row["prediction"]) for row in read_jsonl(run / "generations/test.jsonl")]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_same_run(run, expected):
    assert read_losses(run) == pytest.approx(read_losses(expected), rel=1e-4)
    torch.testing.assert_close(read_weights(run), read_weights(expected), atol=2e-5, rtol=0)
