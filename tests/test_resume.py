"""Real `tune run` processes, stopped in every way and started again."""

import resource
import signal
import time
from random import Random

import torch

from tests.support.runs import (
    COSINE,
    build_overrides,
    count_logged_steps,
    read_jsonl,
    read_steps,
    read_weights,
    start_tune,
    wait_for_exit,
    wait_until,
)

SETTINGS = "max_steps=130", "save_every_n_steps=7", "validation.every_n_steps=20", *COSINE  # an epoch is 90 steps


def read_log_without_times(run):
    return [{key: value for key, value in line.items() if key != "seconds"} for line in read_jsonl(run / "log.jsonl")]


def kill_during_a_save(process, run):
    """Stop the process first, to confirm that the checkpoint is still incomplete when it is killed."""
    while True:
        wait_until(lambda: any(run.glob("checkpoints/.*.partial")), process)
        process.send_signal(signal.SIGSTOP)
        time.sleep(0.05)
        if any(run.glob("checkpoints/.*.partial")):
            return process.kill()
        process.send_signal(signal.SIGCONT)


def test_a_run_stopped_in_every_way_ends_on_the_same_bits(tiny, tmp_path):
    uninterrupted, run, rng = tmp_path / "straight", tmp_path / "stopped", Random(0)

    def start_run(directory=run, **options):
        return start_tune("ours", *build_overrides(tiny, directory, *SETTINGS), env={"OMP_NUM_THREADS": "1"}, **options)

    reference = start_run(uninterrupted)
    for interruption, step in (
        (signal.SIGKILL, 10),
        (signal.SIGINT, 30),
        ("saving", 45),
        (signal.SIGTERM, 70),
        (signal.SIGKILL, 95),
    ):
        process = start_run()
        wait_until(lambda step=step: count_logged_steps(run) >= step, process)
        time.sleep(rng.uniform(0, 0.05))
        if interruption == signal.SIGINT:
            process.stdout.close()  # as when Ctrl-C ends the `| tee` too
        kill_during_a_save(process, run) if interruption == "saving" else process.send_signal(interruption)
        if interruption == signal.SIGTERM:
            assert "Saved step" in wait_for_exit(process, 128 + interruption)
        assert process.wait(60) != 0
        if interruption in (signal.SIGINT, signal.SIGTERM):
            assert (run / f"checkpoints/step-{count_logged_steps(run):08d}.pt").exists()

    # A limit on the size of files fails the next save as a full disk would.
    output = wait_for_exit(
        start_run(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))), 1
    )
    assert "Error: File too large" in output and "Traceback" not in output

    assert "Resuming from step" in wait_for_exit(start_run())
    wait_for_exit(reference)
    torch.testing.assert_close(read_weights(run), read_weights(uninterrupted), atol=0, rtol=0)
    assert read_log_without_times(run) == read_log_without_times(uninterrupted)
    assert [line["step"] for line in read_steps(run)] == list(range(1, 131))
    assert len(list(run.glob("checkpoints/*"))) == 1


def test_a_mistake_ends_in_one_plain_line(tmp_path):
    output = wait_for_exit(start_tune("ours", "optimizer.rl=1", cwd=tmp_path), 1)
    assert output.splitlines()[-1] == "Error: Unknown key optimizer.rl. Did you mean optimizer.lr?"
    assert "Traceback" not in output and not any(tmp_path.iterdir())
