"""Real processes on loopback against one process with the whole batch."""

import socket

import psutil
import pytest

from tests.support.runs import (
    LOOPBACK,
    MINING,
    ROOT,
    assert_same_run,
    build_overrides,
    count_logged_steps,
    read_replies,
    read_steps,
    run_training,
    save_jsonl,
    start_tune,
    wait_for_exit,
    wait_until,
)

TWO_PROCESSES = ("--nproc_per_node", "2", "--local_addr", "127.0.0.1")


@pytest.mark.parametrize(
    "extra",
    [
        ("parallel=ddp",),
        ("parallel=fsdp",),
        ("parallel=fsdp", "lora.rank=2", "lora.quantize=true", *MINING),
        ("parallel=fsdp", "backend=transformers", "lora.rank=2", "lora.train_stop_token=true", *MINING),
    ],
    ids=["ddp", "fsdp", "fsdp with QLoRA and mining", "fsdp on transformers with LoRA and mining"],
)
def test_two_processes_match_one_and_take_over_its_checkpoint(tiny, tmp_path, uneven_data, extra):
    one = run_training(tiny, tmp_path / "one", *uneven_data, *extra, "max_steps=8", "eval.max_examples=5")
    two = run_training(tiny, tmp_path / "two", *uneven_data, *extra, "max_steps=2")
    arguments = build_overrides(tiny, two, *uneven_data, *extra, "max_steps=6", "batch_size=2", "eval.max_examples=5")
    output = wait_for_exit(start_tune("ours", *arguments, launcher=TWO_PROCESSES, env=LOOPBACK, cwd=ROOT))
    assert output.count("Total batch: 4") == output.count("rouge_l") == 1
    shared = read_replies(two)
    assert shared == read_replies(run_training(tiny, two, *uneven_data, *extra, "max_steps=6", "eval.max_examples=6"))
    assert [name for name, _ in shared] == ["1", "2", "3", "4", "5"]
    assert_same_run(run_training(tiny, two, *uneven_data, *extra, "max_steps=8"), one)


@pytest.mark.parametrize(
    "extra",
    [("parallel=fsdp",), ("parallel=fsdp", "lora.rank=2", "lora.train_stop_token=true")],
    ids=["fsdp", "fsdp with LoRA"],
)
def test_two_processes_match_one_with_a_reference_model_and_span_metrics(tiny, tmp_path, extra):
    records = [
        {"history": f"Who is {n}?", "chosen": f"Ann {n}.", "rejected": f"[[Bo]] {n}." + " No." * n} for n in range(8)
    ]
    (tmp_path / "data").mkdir()
    for split in "train", "valid":
        save_jsonl(tmp_path / "data" / f"{split}.jsonl", records)
    extra = *extra, f"dataset.source={tmp_path / 'data'}", "loss.kl=1", "optimizer.eps=1e-3"
    one = run_training(tiny, tmp_path / "one", *extra, name="dpo")
    arguments = build_overrides(tiny, tmp_path / "two", *extra, "batch_size=2")
    wait_for_exit(start_tune("dpo", *arguments, launcher=TWO_PROCESSES, env=LOOPBACK, cwd=ROOT))
    assert_same_run(tmp_path / "two", one)


def test_two_nodes_of_which_one_is_killed(tiny, tmp_path, uneven_data):
    uneven_data = *uneven_data, "max_steps=60", "save_every_n_steps=4", "optimizer.lr=3e-4"
    run = tmp_path / "nodes"

    def start_nodes():
        with socket.create_server(("127.0.0.1", 0)) as free:
            endpoint = f"127.0.0.1:{free.getsockname()[1]}"
        launcher = "--nnodes", "2", "--nproc_per_node", "1", "--rdzv_endpoint", endpoint, "--node_rank"
        arguments = build_overrides(tiny, run, *uneven_data, "batch_size=2")
        env = LOOPBACK | {"OMP_NUM_THREADS": "1"}
        return [start_tune("ours", *arguments, launcher=(*launcher, rank), env=env) for rank in "01"]

    nodes = start_nodes()
    wait_until(lambda: count_logged_steps(run) >= 10, nodes[0])
    (rank,) = psutil.Process(nodes[1].pid).children()
    rank.kill()
    for node in nodes:
        wait_for_exit(node, 1)
    assert len(read_steps(run)) < 60
    assert "Resuming from step" in "".join(map(wait_for_exit, start_nodes()))
    assert_same_run(run, run_training(tiny, tmp_path / "one", *uneven_data))
