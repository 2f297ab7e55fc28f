import sys

import pytest
from hypothesis import settings
from transformers import AutoTokenizer, GPT2Config

from negaposi_recipe.cli.parser import main
from negaposi_recipe.data import demo
from negaposi_recipe.data.tokenizer import ChatTokenizer
from negaposi_recipe.models.hub import model_folder
from negaposi_recipe.recipe import NegaPosiRecipe
from tests.support.models import FAMILIES, compute_logits, save_model
from tests.support.runs import save_jsonl

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def gpt2():
    return model_folder("openai-community/gpt2")


@pytest.fixture(scope="session")
def smollm():
    return model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def tokenizer(gpt2):
    return ChatTokenizer(gpt2, 1024)


@pytest.fixture(scope="session")
def small_vocabulary(gpt2):
    """A byte-level tokenizer like GPT-2's, with few enough tokens for tiny models to be quick."""

    texts = [
        " ".join([*row["history"], row["response"], "User: Assistant: Knowledge:"])
        for _, row in demo.build_splits()["train"]
    ]
    return AutoTokenizer.from_pretrained(gpt2).train_new_from_iterator([texts], 600, show_progress=False)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, small_vocabulary):
    sizes = GPT2Config(vocab_size=600, n_embd=32, n_layer=2, n_head=2, n_positions=512, bos_token_id=0, eos_token_id=0)
    return save_model(tmp_path_factory.mktemp("tiny"), sizes, small_vocabulary)


@pytest.fixture
def negaposi(monkeypatch, capsys):
    """The `negaposi` command in this process. Returns its standard output, or its error if one is expected."""

    def run_command(*arguments, fails=False):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["negaposi", *map(str, arguments)])
        if not fails:
            main()
            return capsys.readouterr().out
        with pytest.raises(SystemExit) as stop:
            main()
        assert stop.value.code
        return capsys.readouterr().err

    return run_command


@pytest.fixture(scope="session", params=FAMILIES)
def family(request, tmp_path_factory, small_vocabulary):
    directory = tmp_path_factory.mktemp(request.param)
    return save_model(directory, FAMILIES[request.param], small_vocabulary, max_shard_size="60KB")


@pytest.fixture(scope="session")
def uneven_data(tmp_path_factory):
    """Overrides for nine examples of very different lengths: an epoch's last batch leaves one of two ranks empty."""
    directory = tmp_path_factory.mktemp("data")
    for split, count in ("train", 9), ("valid", 3), ("test", 5):
        records = [
            {"history": [f"Who wrote {n}?"], "response": f"It is from {n}." * (1 + n * n % 7), "knowledge": str(n)}
            for n in range(count)
        ]
        save_jsonl(directory / f"{split}.jsonl", records)
    # A large eps keeps Adam from amplifying rounding errors in gradients that should be zero.
    return (
        f"dataset.source={directory}",
        "dropout=0",
        "optimizer.eps=1e-3",
        "tokens_per_pass=90",
        "validation.every_n_steps=2",
    )


@pytest.fixture
def trained_logits(monkeypatch):
    """The logits of each model in training, at the moment of its export."""
    logits, export = [], NegaPosiRecipe.save_checkpoint

    def record_logits(self, engine):
        logits.append(compute_logits(engine.model.eval()))
        export(self, engine)

    monkeypatch.setattr(NegaPosiRecipe, "save_checkpoint", record_logits)
    return logits
