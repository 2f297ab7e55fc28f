"""Whole runs of a tiny model, in this process."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from negaposi_recipe.loss import Terms
from negaposi_recipe.metrics.definitions import METRICS
from negaposi_recipe.metrics.scorer import Scorer
from negaposi_recipe.ops import head
from negaposi_recipe.runs.directory import RunDirectory
from negaposi_recipe.training.engine import Engine
from negaposi_recipe.utils.device import resolve_precision
from negaposi_recipe.utils.errors import UserError, explain_error
from tests.support.runs import (
    COSINE,
    PAIRS,
    assert_same_run,
    read_files,
    read_jsonl,
    read_steps,
    read_weights,
    run_training,
    save_jsonl,
)


def test_a_run_writes_what_the_docs_say_and_transformers_gives_the_same_replies(tiny, tmp_path, capsys):
    logger = "metric_logger=torchtune.training.metric_logging.DiskLogger"
    settings = "max_steps=150", "optimizer.lr=1e-2", "eval.max_examples=12", "eval.max_new_tokens=40", logger
    run = run_training(tiny, tmp_path / "run", *settings)
    log = read_steps(run)
    assert [line["step"] for line in log] == list(range(1, 151))
    for line in log:
        assert line["loss"] == pytest.approx(
            line["loss_posi"] + 0.5 * line["loss_nega"] + 0.8 * line["loss_error"], 1e-5
        )
        assert line["seconds"] > 0 and 0 < line["error_p"] < 1
    assert log[-1]["loss"] < log[0]["loss"] / 2
    assert {"valid_loss_posi", "valid_loss_nega", "valid_error_p"} < read_jsonl(run / "log.jsonl")[-1].keys()
    assert "Step 150 | seconds" in next(run.glob("logs/*.txt")).read_text()
    metrics = json.loads((run / "metrics.json").read_text())
    assert list(metrics) == ["test", "signature", "format_version"] and list(metrics["test"]) == [
        *METRICS,
        "train_overlap",
    ]
    assert f"{metrics['test']['f1']:.2f}" in capsys.readouterr().out

    model, tokenizer = AutoModelForCausalLM.from_pretrained(run / "model"), AutoTokenizer.from_pretrained(run / "model")
    rows = read_jsonl(run / "generations/test.jsonl")
    assert len(rows) == 12 and sum(row["finished"] for row in rows) > 6  # the pad id is the end-of-text id
    for row in rows:
        turns = [
            line.split(": ", 1) for line in row["prompt"].split("\n") if line.startswith(("User: ", "Assistant: "))
        ]
        messages = [{"role": role.lower(), "content": content} for role, content in turns]
        inputs = tokenizer.apply_chat_template(
            messages, knowledge=row["knowledge"], add_generation_prompt=True, return_tensors="pt"
        )
        reply = model.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(reply, skip_special_tokens=True).strip() == row["prediction"]

    before = read_files(run)
    run_training(tiny, run, *settings)
    assert f"{metrics['test']['f1']:.2f}" in capsys.readouterr().out
    assert read_files(run) == before


@pytest.mark.parametrize(
    "settings",
    [
        ("batch_size=1", "gradient_accumulation_steps=4"),
        ("tokens_per_pass=150",),
        ("enable_activation_checkpointing=true",),
    ],
)
def test_dividing_a_step_does_not_change_its_update(tiny, tmp_path, settings):
    # Unlike Adam, plain SGD shows an error in the gradient's scale.
    shared = "optimizer=torch.optim.SGD", "clip_grad_norm=null", f"dropout={0.1 * ('checkpointing' in settings[0])}"
    whole, divided = run_training(tiny, tmp_path / "a", *shared), run_training(tiny, tmp_path / "b", *shared, *settings)
    assert [line["loss"] for line in read_steps(divided)] == pytest.approx(
        [line["loss"] for line in read_steps(whole)], rel=1e-5
    )
    torch.testing.assert_close(read_weights(divided), read_weights(whole), atol=1e-6, rtol=0)


def test_bf16_keeps_fp32_weights_and_about_the_same_loss(tiny, tmp_path):
    full, half = run_training(tiny, tmp_path / "a"), run_training(tiny, tmp_path / "b", "precision=bf16")
    losses = [[line["loss"] for line in read_steps(run)] for run in (full, half)]
    assert losses[1] == pytest.approx(losses[0], rel=5e-3) and losses[1] != losses[0]
    assert {tensor.dtype for tensor in read_weights(half).values()} == {torch.float32}


@pytest.mark.parametrize("extra", [(), ("lora.rank=2",), ("optimizer=torchao.optim.AdamW8bit",)])
def test_an_extended_run_equals_a_longer_run(tiny, tmp_path, extra):
    source = save_jsonl(tmp_path / "d.jsonl", [{"history": [f"Q{n}?"], "response": f"It is {n}."} for n in range(10)])
    with torch.compiler.set_stance("force_eager"):  # torchao's optimizers would take a minute to compile
        longer = run_training(tiny, tmp_path / "a", f"dataset.source={source}", "max_steps=5", *extra)
        for length in 1, 2, 5:
            extended = run_training(tiny, tmp_path / "b", f"dataset.source={source}", f"max_steps={length}", *extra)
    torch.testing.assert_close(read_weights(extended), read_weights(longer), atol=0, rtol=0)
    assert [line["step"] for line in read_steps(extended)] == [1, 2, 3, 4, 5]
    assert [path.name for path in sorted(extended.glob("checkpoints/*"))] == ["step-00000005.pt"]


def test_the_stored_config_repeats_the_run(tiny, tmp_path):
    first = run_training(tiny, tmp_path / "a", *COSINE)
    second = run_training(tiny, tmp_path / "b", name=str(first / "config.yaml"))
    torch.testing.assert_close(read_weights(second), read_weights(first), atol=0, rtol=0)
    assert [line["lr"] for line in read_steps(first)] == pytest.approx([0, 3e-3, 2.25e-3, 0.75e-3])


def test_a_change_that_would_change_the_result_is_refused_by_name(tiny, tmp_path):
    source = save_jsonl(tmp_path / "d.jsonl", PAIRS)
    settings = f"dataset.source={source}", *COSINE
    run = run_training(tiny, tmp_path / "run", *settings, name="suppress")
    before = read_files(run)
    for change, named in {
        "loss.nega=0.7": r"loss.nega \(was .*, now 0.7\)",
        "seed=1": "seed",
        "optimizer.lr=auto": "optimizer.lr",
        "optimizer.weight_decay=0": "optimizer.weight_decay",
        "validation.keep_best=true": "validation.keep_best",
        "batch_size=8": r"total batch .*\(was 4, now 8\)",
        "max_steps=9": "lr_scheduler is tied",
        f"base_model={run / 'model'}": "weights of base_model",
    }.items():
        with pytest.raises(UserError, match=named):
            run_training(tiny, run, *settings, change, name="suppress")
    save_jsonl(source, [{**pair, "chosen": " It is Cy."} for pair in PAIRS])
    with pytest.raises(UserError, match="the training data"):
        run_training(tiny, run, *settings, name="suppress")
    assert read_files(run) == before


def test_automatic_choices_are_kept_on_other_hardware(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    run = run_training(tiny, tmp_path, "precision=auto", "max_steps=1")
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert resolve_precision("auto", torch.device("cpu")) == "fp32"
    assert RunDirectory(run_training(tiny, run, "precision=auto", "max_steps=2")).read_config().precision == "bf16"


def test_an_unrelated_or_locked_directory_is_not_written_to(tiny, tmp_path):
    before = read_files(tiny)
    with pytest.raises(UserError, match="not a run directory"):
        run_training(tiny, tiny)
    assert read_files(tiny) == before
    (other := RunDirectory(tmp_path)).acquire_lock()
    with pytest.raises(UserError, match="Another process"):
        run_training(tiny, tmp_path)
    other.release_lock()


def test_the_decoy_term_is_refused_on_users_rejected_replies(tiny, tmp_path):
    # The wrong word is common in the good reply too: Eq. 2 has no gradient on what the model would never say.
    pairs = [pair | {"chosen": " Ann is is is it.", "rejected": " is is is is it."} for pair in PAIRS]
    source = f"dataset.source={save_jsonl(tmp_path / 'd.jsonl', pairs)}"
    with pytest.raises(UserError, match=r"(?s)loss\.error=0 loss\.kept=0.*teach_rejected"):
        run_training(tiny, tmp_path / "ours", source)
    runs = {
        name: run_training(tiny, tmp_path / name, source, "teach_rejected=true", "max_steps=30", "dropout=0", name=name)
        for name in ("ours", "sft", "suppress")
    }
    final = {name: read_jsonl(run / "log.jsonl")[-1]["valid_error_logp"] for name, run in runs.items()}
    assert final["suppress"] < final["sft"] < final["ours"]


def test_a_scoring_failure_does_not_repeat_training(tiny, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(Scorer, "__call__", None)
        run_training(tiny, tmp_path, "eval.max_examples=2")
    assert read_weights(tmp_path) and not (tmp_path / "metrics.json").exists()
    monkeypatch.setattr(Engine, "train_step", None)
    assert (run_training(tiny, tmp_path, "eval.max_examples=2") / "metrics.json").exists()


def test_a_run_with_deleted_files_is_restored_or_refused(tiny, tmp_path):
    expected = read_weights(run_training(tiny, tmp_path, "eval.max_examples=2"))
    shutil.rmtree(tmp_path / "model")
    torch.testing.assert_close(
        read_weights(run_training(tiny, tmp_path, "eval.max_examples=2")), expected, atol=0, rtol=0
    )
    assert "test" in json.loads((run_training(tiny, tmp_path, "eval.max_examples=0") / "metrics.json").read_text())
    (tmp_path / "model/README.md").write_text("My card")
    (tmp_path / "model/model-q8.safetensors").write_text("My weights")
    assert (run_training(tiny, tmp_path, "max_steps=5") / "model/README.md").read_text() == "My card"
    assert (tmp_path / "model/model-q8.safetensors").read_text() == "My weights"
    assert not (tmp_path / "generations").exists()
    expected = read_weights(run_training(tiny, tmp_path / "../longer", "max_steps=6"))
    shutil.copy(tmp_path / "checkpoints/step-00000005.pt", earlier := tmp_path / "../earlier.pt")
    run_training(tiny, tmp_path, "max_steps=6")
    shutil.move(earlier, tmp_path / "checkpoints/step-00000005.pt")
    for name in "model/model.safetensors", "checkpoints/step-00000006.pt":
        (tmp_path / name).unlink()
    with (tmp_path / "log.jsonl").open("a") as log:
        log.write("broken\n")
    torch.testing.assert_close(read_weights(run_training(tiny, tmp_path, "max_steps=6")), expected, atol=0, rtol=0)
    assert (tmp_path / "model/model.safetensors").stat().st_mode == (tmp_path / "model/README.md").stat().st_mode
    shutil.rmtree(tmp_path / "checkpoints")
    run_training(tiny, tmp_path, "max_steps=6")
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(UserError, match="no checkpoint for step 6"):
        run_training(tiny, tmp_path, "max_steps=6")


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(tiny, tmp_path):
    with pytest.raises(UserError, match=r"finite.*optimizer\.lr"):
        run_training(tiny, tmp_path, "optimizer.lr=1e9", "max_steps=20", "save_every_n_steps=1")
    saved = torch.load(max(tmp_path.glob("checkpoints/*")), weights_only=True)
    assert all(tensor.isfinite().all() for tensor in saved["weights"].values())
    assert not (tmp_path / "model").exists()


def test_early_stopping_keeps_the_best_weights(tiny, tmp_path):
    (data := tmp_path / "data").mkdir()
    save_jsonl(data / "train.jsonl", [{"prompt": "Q", "chosen": " The Tin Loom"}] * 4)
    save_jsonl(data / "valid.jsonl", [{"prompt": "Q", "chosen": " The Paper Ferry"}])
    shared = f"dataset.source={data}", "optimizer.lr=1e-2", "validation.every_n_steps=2"
    settings = *shared, "max_steps=200", "validation.patience=3", "validation.keep_best=true"
    run = run_training(tiny, tmp_path / "run", *settings, name="sft")
    losses = {line["step"]: line["valid_loss"] for line in read_jsonl(run / "log.jsonl") if "valid_loss" in line}
    best = min(losses, key=losses.get)
    assert len(read_steps(run_training(tiny, run, *settings, name="sft"))) == best + 6 < 200
    expected = read_weights(run_training(tiny, tmp_path / "best", *shared, f"max_steps={best}", name="sft"))
    torch.testing.assert_close(read_weights(run), expected, atol=0, rtol=0)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_runs_no_code_and_states_its_format(tiny, tmp_path):
    checkpoint = run_training(tiny, run := tmp_path / "run") / "checkpoints/step-00000004.pt"
    state = torch.load(checkpoint, weights_only=True)
    for change, message in (
        ({"lr": Payload(tmp_path / "ran")}, "more than tensors"),
        ({"format_version": 99}, "Upgrade"),
    ):
        torch.save(state | change, checkpoint)
        with pytest.raises(UserError, match=message):
            run_training(tiny, run, "max_steps=5")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("dataset.source=nothing.csv", "no file or directory nothing.csv"),
        ("base_model=./nothing", "no model directory ./nothing"),
        ("device=tpu", "not available"),
        ("max_seq_len=9999", "n_positions is 512"),
        ("dataset.corruption=entiti", "Did you mean entity"),
        ("lora.quantize=true", "lora.rank"),
        ("checkpointer.checkpoint_dir=elsewhere", "base_model"),
        ("optimizer.weight_decay=-1", "optimizer: Invalid weight_decay"),
    ],
)
def test_mistakes_stop_the_run_before_it_starts(tiny, tmp_path, setting, message):
    with pytest.raises(UserError, match=message):
        run_training(tiny, tmp_path, setting)
    assert not (tmp_path / "run.json").exists()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_no_memory_and_no_disk_are_explained():
    with pytest.raises(RuntimeError) as no_memory:
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises((OSError, RuntimeError)) as no_disk, open("/dev/full", "wb") as file:
        torch.save(torch.zeros(10**6), file)
    assert "tokens_per_pass" in explain_error(no_memory.value) and "disk is full" in explain_error(no_disk.value)
    assert explain_error(KeyError("a bug")) is None


class UnweightedLoss(torch.nn.Module):
    """A user's loss that ignores weights and negatives."""

    def __init__(self):
        super().__init__()

    def forward(self, logits, targets):
        loss = torch.nn.functional.cross_entropy(logits[targets.posi.row], targets.posi.token, reduction="sum")
        return Terms(loss, loss, *[torch.zeros(())] * 4)


def test_a_users_loss_gets_only_the_targets_of_its_chunk(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGIT_COUNT", 1)
    monkeypatch.setattr(head, "_MIN_CHUNK_ROWS", 9)
    overrides = "dropout=0", "optimizer.eps=1e-3", "validation.at_start=false"
    custom = run_training(tiny, tmp_path / "a", *overrides, f"loss={__name__}.UnweightedLoss", name="suppress")
    expected = run_training(tiny, tmp_path / "b", *overrides, name="sft")
    assert_same_run(custom, expected)


@pytest.mark.parametrize(
    ("length", "has_note"), [("epochs=1", True), ("epochs=20", False), ("max_steps=1", False)], ids=str
)
def test_a_very_short_run_is_noted_unless_max_steps_asks_for_it(tiny, tmp_path, capsys, length, has_note):
    source = save_jsonl(tmp_path / "one.jsonl", [{"history": "Hello.", "response": "Good day."}])
    run_training(tiny, tmp_path / "run", f"dataset.source={source}", "max_steps=null", length, name="sft")
    assert ("Raise epochs" in capsys.readouterr().err) == has_note
