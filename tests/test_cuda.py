"""A GPU against the CPU and against float64. Skipped without a GPU."""

import dataclasses
import socket

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

from negaposi_recipe.config.loader import load_config
from negaposi_recipe.data.builder import build_dataset
from negaposi_recipe.data.packing import pack
from negaposi_recipe.data.padding import pad_batch
from negaposi_recipe.data.prefix_tree import BatchFormat
from negaposi_recipe.data.tokenizer import ChatTokenizer
from negaposi_recipe.data.triplets import triplet_dataset
from negaposi_recipe.distributed import DistributedContext
from negaposi_recipe.generation.decoding import TextGenerator
from negaposi_recipe.generation.requests import GenerationRequest, SamplingParams
from negaposi_recipe.models.gpt2 import convert_tune_to_hf
from negaposi_recipe.models.loading import load_for_generation
from negaposi_recipe.ops.attention import compute_tree_attention
from negaposi_recipe.training.defaults import resolve_defaults
from negaposi_recipe.training.engine import Engine
from negaposi_recipe.utils.device import move_to_device, resolve_device
from tests.support.models import SIZES, save_model
from tests.support.reference import compute_three_pass_loss, compute_varlen_attention
from tests.support.runs import (
    COSINE,
    LOOPBACK,
    MINING,
    ROOT,
    assert_same_run,
    build_overrides,
    read_jsonl,
    read_losses,
    read_replies,
    read_steps,
    run_training,
    start_tune,
    wait_for_exit,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
# A large eps keeps Adam from amplifying rounding errors in gradients that should be zero.
EXACT = "dropout=0", "optimizer.eps=1e-3"


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def flash_model(request, tmp_path_factory, small_vocabulary):
    """Models whose head size FlashAttention supports."""
    gpt2 = GPT2Config(vocab_size=600, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    llama = LlamaConfig(**SIZES | {"hidden_size": 64, "num_key_value_heads": 2})
    return save_model(tmp_path_factory.mktemp("model"), gpt2 if request.param == "gpt2" else llama, small_vocabulary)


def build_engine(directory, *overrides):
    device = resolve_device("cuda")
    config = resolve_defaults(load_config("ours", ["dataset.source=demo", *overrides]), directory, device)
    return Engine(config, directory, DistributedContext(device), total_steps=40), build_dataset(config, directory)


def run_steps(engine, dataset, step_count=24):
    """Return each step's loss and gradient norm, and the total change of the weights."""
    before = concatenate_tensors(engine.parameters)
    metrics = [
        engine.train_step(engine.collate(dataset[8 * step : 8 * step + 8]), step + 1)() for step in range(step_count)
    ]
    return [line[key] for line in metrics for key in ("loss", "grad_norm")], concatenate_tensors(
        engine.parameters
    ) - before


def concatenate_tensors(tensors):
    return torch.cat([tensors[name].detach().flatten().double() for name in sorted(tensors)])


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 5e-3), ("bf16", 0.02)])
def test_gpt2s_loss_and_gradient_match_three_passes_in_float64(gpt2, precision, tolerance):
    engine, dataset = build_engine(gpt2, "dropout=0", f"precision={precision}")
    reference = AutoModelForCausalLM.from_pretrained(gpt2).to("cuda", torch.float64)
    for start in 0, 16, 32:
        reference.zero_grad(), engine.optimizer.zero_grad()
        (
            expected_loss := compute_three_pass_loss(reference, dataset[start : start + 16], engine.objective.loss)
        ).backward()
        ((spec, buffer),) = engine.collate(dataset[start : start + 16]).microbatches
        loss = engine.executor.accumulate_gradients(spec, torch.from_numpy(buffer).cuda())[0].item()
        actual = concatenate_tensors(convert_tune_to_hf({name: p.grad for name, p in engine.parameters.items()}))
        expected = concatenate_tensors({name: p.grad for name, p in reference.named_parameters()})
        error = ((actual - expected).norm() / expected.norm()).item()
        print(f"{precision}: relative gradient error {error:.2g}")
        assert loss == pytest.approx(expected_loss.item(), rel=tolerance / 4) and error < tolerance


@pytest.mark.parametrize("window", [None, 9])
def test_flash_attention_on_a_padded_layout_matches_the_reference(tiny, window):
    triplets = triplet_dataset(ChatTokenizer(tiny, 512), "demo", negatives=3)[:16]
    tree = move_to_device(pad_batch(pack(triplets, BatchFormat(flash_attention=True))).tree, torch.device("cuda"))
    torch.manual_seed(0)
    q, k, v = inputs = [
        torch.randn(len(tree.tokens), heads, 64, device="cuda").bfloat16().requires_grad_() for heads in (4, 2, 2)
    ]
    keys, values = (x.double()[tree.layout.key_indices] for x in (k, v))
    outputs = (
        compute_tree_attention(q, k, v, 0.0, window, tree=tree),
        compute_varlen_attention(q.double(), keys, values, 0.0, window, tree.layout),
    )
    grad = torch.randn_like(q)
    actual, expected = ([output, *torch.autograd.grad(output, inputs, grad.to(output))] for output in outputs)
    assert all((a - e).double().norm() < 0.01 * e.double().norm() for a, e in zip(actual, expected, strict=True))


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        COSINE,
        ("tokens_per_pass=300",),
        ("lora.rank=2",),
        ("optimizer=torch.optim.SGD",),
        ("compile=true",),
        ("loss=negaposi_recipe.group_loss.DPOLoss", "loss.kl=1"),
        ("backend=transformers",),
    ],
    ids=["whole step", "schedule", "microbatches", "lora", "sgd", "compiled", "dpo and kl", "transformers"],
)
def test_replayed_steps_match_eager_steps_with_dropout(flash_model, overrides):
    overrides = (
        "dropout=0.1",
        "optimizer.lr=1e-3",
        *overrides,
        *(() if "SGD" in str(overrides) else ["optimizer.eps=1e-3"]),
    )
    engine, dataset = build_engine(flash_model, *overrides)
    metrics, update = run_steps(engine, dataset)
    assert engine.executor.graphs.replay_count > 12 and engine.executor.graph_error < 0.01
    eager, _ = build_engine(flash_model, *overrides)
    eager.executor.graphs.enabled = False  # keeps the padding, so that dropout masks are the same
    expected_metrics, expected_update = run_steps(eager, dataset)
    assert metrics == pytest.approx(expected_metrics, rel=0.02)
    assert (update - expected_update).norm() < 0.03 * expected_update.norm()


@pytest.mark.parametrize(
    ("fault", "message"), [("host value", "differs from the eager one"), ("host sync", "capture failed")]
)
def test_a_run_whose_graph_is_wrong_continues_eagerly(flash_model, fault, message, capsys):
    engine, dataset = build_engine(flash_model, *EXACT)
    loss = engine.objective.loss

    def compute_faulty_loss(logits, targets):
        terms = loss(logits, targets)
        if fault == "host sync":
            terms.loss.item()
        return terms._replace(loss=terms.loss * (2 if torch.cuda.is_current_stream_capturing() else 1))

    engine.executor.objective = dataclasses.replace(engine.objective, loss=compute_faulty_loss)
    metrics, _ = run_steps(engine, dataset, 6)
    assert message in capsys.readouterr().err and engine.executor.graphs.replay_count == 0
    assert metrics == pytest.approx(run_steps(*build_engine(flash_model, *EXACT), 6)[0], rel=0.02)


def test_the_host_does_not_wait_for_a_step(flash_model):
    engine, dataset = build_engine(flash_model)
    batch = engine.collate(dataset[:8])
    for step in 1, 2:
        engine.train_step(batch, step)
    torch.cuda.set_sync_debug_mode("error")
    try:
        wait_for_metrics = engine.train_step(batch, 3)
        with pytest.raises(RuntimeError, match="synchroniz"):
            torch.ones(1, device="cuda").item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert wait_for_metrics()["loss"] > 0


def test_replayed_decoding_matches_the_cpu_and_follows_the_live_weights(flash_model):
    engine, dataset = build_engine(flash_model, "optimizer.lr=1e-2")

    def generate_tokens(generator, sampling):
        requests = [GenerationRequest(triplet.prompt.tokens, key=str(n)) for n, triplet in enumerate(dataset[:70])]
        list(generator.generate(requests, range(0, 600, 30), 20, 512, sampling))
        return [request.tokens for request in requests]

    for sampling in None, SamplingParams(0.8, 0.9), None:
        run_steps(engine, dataset, 3)
        on_cpu = load_for_generation(engine.config, flash_model, torch.device("cpu"), engine.gather_weights())
        with engine.open_generator() as generator:
            actual = generate_tokens(generator, sampling)
        assert sum(a != e for a, e in zip(actual, generate_tokens(TextGenerator(on_cpu), sampling), strict=True)) <= 1
    assert generator.graphs.enabled and generator.graphs.replay_count > 10


@pytest.mark.parametrize(
    "extra",
    [
        ("tokens_per_pass=300",),
        ("lora.rank=2",),
        ("lora.rank=2", "lora.quantize=true", "enable_activation_checkpointing=true"),
    ],
    ids=["full", "lora", "qlora"],
)
def test_a_run_matches_the_cpu(flash_model, tmp_path, extra):
    overrides = *EXACT, *extra, "eval.max_examples=6", "max_steps=12", "validation.every_n_steps=4"
    gpu, cpu = (
        run_training(flash_model, tmp_path / device, *overrides, f"device={device}") for device in ("cuda", "cpu")
    )
    assert_same_run(gpu, cpu)
    assert read_replies(gpu) == read_replies(cpu)

    run = run_training(
        flash_model, tmp_path / "bf16", *overrides, "device=cuda", "precision=bf16", "eval.precision=bf16"
    )
    assert read_losses(run) == pytest.approx(read_losses(cpu), rel=0.02)
    actual, expected = ([row["reference_nll"] for row in read_jsonl(r / "generations/test.jsonl")] for r in (run, cpu))
    assert actual == pytest.approx(expected, rel=0.02)


def test_a_run_that_mines_moves_between_devices(tiny, tmp_path):
    overrides = *EXACT, *MINING, "validation.every_n_steps=2"
    for last_step, device in (4, "cuda"), (8, "cpu"), (14, "cuda"):
        moved = run_training(tiny, tmp_path / "moved", *overrides, f"max_steps={last_step}", f"device={device}")
    assert_same_run(moved, run_training(tiny, tmp_path / "cpu", *overrides, "max_steps=14"))


@pytest.mark.parametrize("extra", [(), ("lora.rank=2",)], ids=["full", "lora"])
def test_mining_in_bf16_finds_negatives(flash_model, tmp_path, extra):
    overrides = *MINING, *extra, "device=cuda", "precision=bf16", "eval.precision=bf16", "max_steps=16"
    steps = read_steps(run_training(flash_model, tmp_path, *overrides, name="faithful"))
    assert [line["loss_nega"] > 0 for line in steps[:6]] == [False] * 3 + [True] * 3


def test_a_resumed_run_has_the_same_dropout(flash_model, tmp_path):
    def train_until(name, last_step):
        overrides = "device=cuda", "precision=bf16", "dropout=0.3", "optimizer.eps=1e-3", "validation.every_n_steps=2"
        return run_training(flash_model, tmp_path / name, *overrides, f"max_steps={last_step}")

    train_until("resumed", 10)
    assert read_losses(train_until("resumed", 16)) == pytest.approx(read_losses(train_until("whole", 16)), rel=1e-3)


@pytest.mark.parametrize(
    "extra",
    [
        ("parallel=ddp",),
        ("parallel=ddp", "precision=bf16"),
        ("parallel=fsdp",),
        ("parallel=fsdp", "lora.rank=2", "lora.quantize=true", *MINING),
    ],
    ids=["ddp", "ddp with graphs", "fsdp", "fsdp with QLoRA and mining"],
)
def test_two_nodes_over_nccl_match_one_cpu(tiny, tmp_path, uneven_data, extra):
    """With different NCCL host ids, two ranks can share one GPU."""
    overrides = *uneven_data, *extra, "max_steps=8", "eval.max_examples=5"
    run = run_training(tiny, tmp_path / "nodes", *uneven_data, *extra, "max_steps=2")
    with socket.create_server(("127.0.0.1", 0)) as free:
        launcher = "--nnodes", "2", "--nproc_per_node", "1", "--rdzv_endpoint", f"127.0.0.1:{free.getsockname()[1]}"
    arguments = build_overrides(tiny, run, *overrides, "batch_size=2", "device=cuda")
    env = LOOPBACK | {"NCCL_SOCKET_IFNAME": LOOPBACK["GLOO_SOCKET_IFNAME"], "NCCL_IB_DISABLE": "1"}
    nodes = [
        start_tune(
            "ours", *arguments, launcher=(*launcher, "--node_rank", rank), env=env | {"NCCL_HOSTID": rank}, cwd=ROOT
        )
        for rank in "01"
    ]
    output = "".join(map(wait_for_exit, nodes))
    assert "on cuda" in output and "without CUDA graphs" not in output
    expected = run_training(tiny, tmp_path / "one", *overrides)
    if "precision=bf16" in extra:
        assert read_losses(run) == pytest.approx(read_losses(expected), rel=0.01)
    else:
        assert_same_run(run, expected)
        assert read_replies(run) == read_replies(expected)
