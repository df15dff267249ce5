"""However a run is stopped, it loses little, and goes on as it began."""

import os
import random
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
from conftest import (
    STORED,
    TRAIN,
    distill,
    lines,
    log,
    prepare_here,
    records,
    refused,
    snapshot,
    start,
    wait_until,
    weights,
)
from models import save_gpt2, write_lines
from safetensors.torch import load_file

pytestmark = pytest.mark.usefixtures("token_file")
FOREVER = f"{TRAIN} --steps 1000000 --out run"


def saved_step(folder="run"):
    return load_file(f"{folder}/checkpoint.safetensors")["step"].item()


def running(command, **options):
    process = start(command, **options)
    wait_until(process, lambda: lines("run") >= 3)
    return process


@pytest.mark.parametrize(
    "signals", ["SIGTERM SIGTERM", "SIGHUP", "SIGINT SIGINT", "SIGINT SIGTERM", "SIGUSR2"]
)
def test_a_signal_saves(signals):
    process = running(f"{FOREVER} --accumulate 200")
    for name in signals.split():
        process.send_signal(getattr(signal, name))
        time.sleep(0.002)
    assert process.wait() == 130
    assert saved_step() == lines("run")


def test_a_second_ctrl_c_ends_it_at_once():
    process = start(f"{FOREVER} --accumulate 4000")
    wait_until(process, lambda: lines("run") > 0)
    # Between two steps the first signal would end the run, so the next must have begun.
    threads = psutil.Process(process.pid).threads
    logged_at = threads()[0].user_time
    wait_until(process, lambda: threads()[0].user_time > logged_at + 0.05)
    # A busy machine may deliver two signals together, and those count as one.
    while process.poll() is None:
        process.send_signal(signal.SIGINT)
        time.sleep(0.2)
    assert process.wait() == -signal.SIGINT


def test_a_run_under_nohup_goes_on():
    process = running(FOREVER, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    process.send_signal(signal.SIGHUP)
    done = lines("run")
    wait_until(process, lambda: lines("run") > done + 50)
    process.terminate()
    assert process.wait() == 130


def test_a_run_saves_by_time():
    process = running(f"{FOREVER} --save-minutes 0.002")
    wait_until(process, Path("run/checkpoint.safetensors").exists)
    process.kill()
    process.wait()
    assert saved_step() > 0


def test_resume_needs_no_other_flag_wherever_the_files_are():
    Path("job").mkdir()
    shutil.copy("tokens", "job")
    save_gpt2("job/teacher")
    save_gpt2("job/student")
    command = (
        "train --teacher job/teacher --student job/student --tokens job/tokens --eval-tokens "
        "job/tokens --eval-max-tokens 99 --eval-every 50 --steps 300 --batch 2 --accumulate 2 "
        "--seq-len 9 --dtype bf16 --divergence jsd --hidden-weight 1 --freeze wpe --seed 5 --out"
    )
    distill(command, "whole")
    process = running(f"{command} run")
    process.terminate()
    assert process.wait() == 130
    shutil.rmtree("job/student")
    shutil.copytree("run", "moved")

    distill("train --out ../run --resume", cwd="job")
    assert weights("run") == weights("whole") and weights("run/best") == weights("whole/best")
    assert log("run", "loss") == log("whole", "loss")

    Path("job/tokens").rename("renamed")
    assert "job/tokens: No such file" in refused("train --out moved --resume")
    distill("train --out moved --resume --tokens renamed --eval-tokens renamed")
    assert weights("moved") == weights("whole")


def test_a_finished_run_is_extended_and_not_cut():
    distill(f"{TRAIN} --epochs 1 --out run")
    first = log("run", "loss")
    distill("train --out run --resume --epochs 2")
    assert log("run", "step") == list(range(1, 2 * len(first) + 1))
    assert log("run", "loss")[: len(first)] == first
    before = weights("run")
    distill("train --out run --resume --steps 100")
    assert saved_step() == 100 and weights("run") != before
    assert "not cut to 99" in refused("train --out run --resume --steps 99")
    assert "another --seed" in refused("train --out run --resume --seed 1")
    shutil.copytree("run", "copy")
    assert "without --teacher" in refused("train --out run --resume --teacher copy")


def test_a_finished_command_does_nothing_again():
    save_gpt2("teacher")
    write_lines("data.jsonl", [{"text": "Line 1"}, {"prompt": "Line"}])
    prepare_here("--model teacher --data data.jsonl --out docs")
    commands = [
        f"{TRAIN} --steps 2 --eval-tokens tokens --out run",
        "export --run run --out model",
        "cache --teacher teacher --tokens tokens --out cache",
        "eval --model run --tokens tokens --json scores",
        "generate --model teacher --tokens docs --out lines",
    ]

    def files():
        return {path: path.stat().st_ino for path in Path().rglob("*")}, snapshot()

    said = [distill(command) for command in commands]
    before = files()
    assert [distill(command) for command in commands] == said
    assert files() == before
    for command, change in zip(
        commands, ["--seed 1", "--dtype bf16", "", "--seq-len 9", "--seed 1"], strict=True
    ):
        if change:
            assert "--overwrite" in distill(f"{command} {change}", status=1)
            assert files() == before
    for command, change in ((commands[3], "--seq-len 9"), (commands[4], "--seed 1")):
        earlier = Path(command.split()[-1]).read_text()
        distill(f"{command} {change} --overwrite")
        assert Path(command.split()[-1]).read_text() != earlier


@pytest.mark.parametrize("overwrites", [False, True])
def test_after_a_kill_at_any_moment_the_run_has_its_own_log_and_best(overwrites):
    command = f"{TRAIN} --steps 60 --eval-tokens tokens --eval-max-tokens 99 --eval-every 2"
    command += " --save-every 5 --resume --out"
    began = time.monotonic()
    distill(command, "whole")
    took, moments = time.monotonic() - began, random.Random(0)
    distill(command, "earlier", "--seed", 1, "--lr", 0.03)
    for trial in range(12):
        out = f"run{trial}"
        if overwrites:
            shutil.copytree("earlier", out)
        again = f"{command} {out} {'--overwrite' * overwrites}"
        process = start(again)
        time.sleep(took * moments.random() ** 3)
        process.kill()
        process.wait()
        distill(again)
        assert (weights(out), weights(f"{out}/best")) == (weights("whole"), weights("whole/best"))
        assert log(out, "loss") == log("whole", "loss")
        assert sorted(os.listdir(out)) == sorted(os.listdir("whole"))


def test_a_kill_while_the_models_load_leaves_nothing_in_the_way():
    Path("run/best").mkdir(parents=True)
    distill(f"{TRAIN} --steps 1 --eval-tokens tokens --out run --resume")


def test_a_best_model_is_never_traded_for_a_worse():
    command = f"{TRAIN} --eval-tokens tokens --lr 0.01 --out"
    distill(command, "long", "--steps", 300)
    # As after a kill, the best model is newer than the checkpoint.
    distill(command, "run", "--steps", 2)
    shutil.rmtree("run/best")
    shutil.copytree("long/best", "run/best")
    Path("other").write_bytes(Path("tokens").read_bytes()[:500])
    distill("train --out run --resume --steps 4")
    distill("train --out run --resume --steps 6 --eval-tokens other")
    assert "eval_loss" in records("run")[-1] and weights("run/best") == weights("long/best")


@pytest.mark.parametrize("victim", ["tokens", "held", "cache/shard-00000.safetensors"])
@pytest.mark.parametrize("change", ["shrinks", "same size"])
def test_an_input_that_is_written_over_stops_the_run_with_a_save(victim, change):
    shutil.copy("tokens", "held")
    command = f"{FOREVER} --eval-tokens held --eval-every 50 --eval-max-tokens 99"
    if "cache" in victim:
        distill(f"{TRAIN} --steps 1 --out teacher")
        distill("cache --teacher teacher --tokens tokens --seq-len 16 --out cache")
        command = command.replace("--tokens tokens", "--cache cache")
    whole = Path(victim).read_bytes()
    process = running(command)
    process.send_signal(signal.SIGSTOP)
    Path(victim).write_bytes(b"" if change == "shrinks" else whole[:-2] + b"\1\0")
    process.send_signal(signal.SIGCONT)
    said = process.communicate()[1].decode()
    assert process.returncode == 1 and f"{victim}: this file has changed" in said
    # A read that was under way when the file shrank ends the run without a new checkpoint.
    if "or its disk has failed" not in said:
        assert saved_step() == log("run", "step")[-1]


def test_an_input_that_is_renamed_over_does_no_harm():
    distill(f"{TRAIN} --steps 400 --out whole")
    process = running(f"{TRAIN} --steps 400 --out run")
    Path("other").write_bytes(bytes(100))
    Path("other").replace("tokens")
    assert process.wait() == 0 and weights("run") == weights("whole")


def test_partial_files_of_a_killed_command_are_cleared():
    shutil.copy(STORED / "documents/documents-v1.safetensors", "docs")
    Path(".lines.0123abcd.fusel-partial").write_text("left by a kill")
    distill(
        "generate --tokens docs --max-new-tokens 1 --out lines --model", STORED / "runs-v1/teacher"
    )
    assert not list(Path().glob(".*"))
