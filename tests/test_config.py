import dataclasses
import subprocess
import sys

import pytest
import yaml

from negaposi_recipe.config.fields import convert_to_dict, flatten_keys
from negaposi_recipe.config.instantiation import resolve_component
from negaposi_recipe.config.loader import load_config, read_defaults
from negaposi_recipe.config.schema import COMPONENT_KEYS
from negaposi_recipe.utils.errors import UserError

PAPER = {
    "ours": ("sentence", 1, 0.5, 0.8),
    "baseline": ("sentence", 1, 0.5, 0),
    "ours_entity": ("entity", 1, 0.5, 0.8),
    "baseline_entity": ("entity", 1, 0.5, 0),
    "ours_span": ("span", 1, 0.5, 0.8),
    "baseline_span": ("span", 1, 0.5, 0),
    "ablation_posi": ("sentence", 1.8, 0.5, 0),
    "ablation_nega": ("sentence", 1, 1.3, 0),
}


@pytest.mark.parametrize("name", PAPER)
def test_the_papers_rows(name):
    config = load_config(name)
    assert (config.dataset.corruption, config.loss.posi, config.loss.nega, config.loss.error, config.loss.kept) == (
        *PAPER[name],
        1,
    )
    assert (config.base_model, config.batch_size, config.epochs, config.output_dir) == (
        "openai-community/gpt2",
        16,
        1,
        f"runs/{name}",
    )


def test_every_listed_config_copies_out_whole(negaposi, tmp_path):
    names = [line.split()[0] for line in negaposi("ls").splitlines()]
    assert {*PAPER, "sft", "demo", "suppress"} <= set(names)
    for name in names:
        negaposi("cp", name, path := tmp_path / f"{name}.yaml")
        assert load_config(str(path)) == (config := load_config(name))
        assert yaml.safe_load(path.read_text()) == convert_to_dict(config)
        assert all(resolve_component(getattr(config, key), key) for key in COMPONENT_KEYS if getattr(config, key))
    assert "already exists" in negaposi("cp", "ours", path, fails=True)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("bach_size=4", "Unknown key bach_size. Did you mean batch_size"),
        ("eval.max_exmples=4", "Did you mean eval.max_examples"),
        ("lr=1e-4", "Did you mean optimizer.lr"),
        ("loss.negaa=1", "Unknown key loss.negaa. Did you mean loss.nega"),
        ("dataset.sorce=x", "Did you mean dataset.source"),
        ("optimizer.weightdecay=0", "Did you mean optimizer.weight_decay"),
        ("loss.nega=-1", "loss.nega must be a number >= 0, got -1"),
        ("batch_size=0", "batch_size must be an integer >= 1"),
        ("optimizer.lr=3,5", "optimizer.lr must be a number"),
        ("precision=fp16", "auto or fp32 or bf16"),
        ("loss=3", "loss must be a mapping"),
        ("optimizer=torch.optim.Nothing", "cannot import torch.optim.Nothing"),
        ("--epochs", "key=value"),
        ("seed=[1", "brackets"),
    ],
)
def test_mistakes_are_named(setting, message):
    with pytest.raises(UserError, match=message):
        config = load_config("ours", [setting])
        for key in ("dataset", "loss", "optimizer"):
            resolve_component(getattr(config, key), key)


def test_a_users_file_states_only_its_differences(tmp_path):
    (path := tmp_path / "mine.yaml").write_bytes(b"\xef\xbb\xbfextends: baseline\r\noptimizer:\r\n  lr: 1e-4\r\n")
    config = load_config(str(path), ["seed=3", "base_model=2024"])
    assert (config.loss.nega, config.optimizer.lr, config.seed, config.output_dir, config.base_model) == (
        0.5,
        1e-4,
        3,
        "runs/mine",
        "2024",
    )
    for text, message in ("seed: 1\n\tepochs: 2", "line 2: not valid YAML"), ("extends: mine.yaml", "extends itself"):
        path.write_text(text)
        with pytest.raises(UserError, match=message):
            load_config(str(path))
    with pytest.raises(UserError, match="Did you mean ours"):
        load_config("our")


def test_help_and_ls_load_nothing_heavy():
    program = (
        "import sys; from negaposi_recipe.cli import main; main(); assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, "ls"], check=True, capture_output=True)


def test_the_config_is_frozen_and_has_exactly_the_keys_of_the_base_file():
    config = load_config("base", ["output_dir=x"])
    assert list(flatten_keys(convert_to_dict(config))) == list(flatten_keys(read_defaults()))
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.optimizer.lr = 1.0
