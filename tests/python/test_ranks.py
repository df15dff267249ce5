"""Several ranks under a launcher do what one process does, and stop together.

On a GPU the ranks may share it. NCCL allows that if each has its own NCCL_HOSTID, and then connects
them over loopback.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from conftest import BIN, lines, log, prepare_here, run, snapshot, wait_until
from families import CONFIGS, save_tiny
from models import TEXT, chat, save_chat_tokenizer, write_lines
from safetensors.torch import load_file

pytestmark = pytest.mark.usefixtures("token_file")

NEW = "train --tokens tokens --vocab-size 50 --layers 1 --width 16 --seq-len 16"
FOREVER = f"{NEW} --batch 2 --steps 1000000 --out run"
F32 = " --dtype f32"  # Runs that are compared must not differ by the rounding of bf16.
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "OMP_NUM_THREADS": "1"}
MPIRUN = (
    "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,vader "
    "--mca oob_tcp_if_include lo --mca odls_base_sigkill_timeout 0"
)
# Each rank leaves its process id, and then becomes the program.
RANK = 'r=${RANK:-$OMPI_COMM_WORLD_RANK}; echo $$ >$0/pid$r; NCCL_HOSTID=rank$r exec "$@"'


class Job:
    def __init__(self, folder, device):
        self.folder, self.device, self.started = folder, device, []

    def start(self, ranks, program, *args, launcher=MPIRUN + " -n"):
        command = [*launcher.split(), ranks, "sh", "-c", RANK, self.folder, BIN / program, *args]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        process = subprocess.Popen(map(str, command), text=True, env=os.environ | LOOPBACK, **pipes)
        self.started.append(process)
        return process

    def distill(self, ranks, command, **options):
        flags = *command.split(), "--device", self.device
        return self.start(ranks, "fusel-distill", *flags, **options)

    def alone(self, command):
        """With as many threads as a rank has, since they decide the order of sums."""
        flags = *command.split(), "--device", self.device
        return run("fusel-distill", *flags, env=os.environ | LOOPBACK)

    def signal(self, rank, number):
        os.kill(int((self.folder / f"pid{rank}").read_text()), number)


@pytest.fixture
def job(tmp_path_factory, device):
    made = Job(tmp_path_factory.mktemp("pids"), device)
    yield made
    for process in made.started:
        process.terminate()
        process.wait(60)


def finish(process, status=0):
    out, err = process.communicate(timeout=120)
    assert process.returncode == status, out + err
    return out, err


def the_error(process):
    """The launcher adds words of its own."""
    ours = [line for line in finish(process, 1)[1].splitlines() if line.startswith("fusel")]
    assert len(ours) == 1, ours
    return ours[0]


def assert_same_run(found, expected, tolerance=2e-5):
    for key in ("loss", "hard", "soft", "grad_norm"):
        assert log(found, key) == pytest.approx(log(expected, key), rel=10 * tolerance), key
    assert log(found, "tokens") == log(expected, "tokens")
    for file in ("model.safetensors", "checkpoint.safetensors"):
        own, other = (load_file(f"{folder}/{file}") for folder in (found, expected))
        torch.testing.assert_close(own, other, rtol=0, atol=tolerance)


@pytest.fixture
def documents(in_scratch_folder):
    """Their answers differ in length, so the ranks count different numbers of tokens."""
    torch.manual_seed(0)
    for folder, width in (("teacher", 32), ("student", 16)):
        changes = {"vocab_size": 320, "eos_token_id": 301, "hidden_size": width}
        save_tiny(type(CONFIGS["qwen3"]).from_dict(CONFIGS["qwen3"].to_dict() | changes), folder)
    save_chat_tokenizer("teacher")
    talks = [chat(TEXT[i : i + 3 + i % 5], TEXT[i : i + 1 + i * i % 40]) for i in range(40)]
    write_lines("data.jsonl", [{"messages": talk} for talk in talks])
    prepare_here("--model teacher --data data.jsonl --out docs --held-out held")


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_library(job, ranks):
    out, _ = finish(job.start(ranks, "fusel-rank-tests", job.device))
    assert out.count("[  PASSED  ]") == ranks and "SKIPPED" not in out


def test_the_example_learns_and_one_rank_reports(job):
    out, _ = finish(job.start(2, "fusel-data-parallel"))
    losses = [float(line.split()[-1]) for line in out.splitlines() if line.startswith("step")]
    assert len(losses) == 5 and losses[-1] < 0.6 * losses[0]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, "--hard-weight 0.5 --accumulate 2 --freeze embed_tokens"),
        (3, "--hidden-weight 1 --recompute --eval-tokens held --eval-every 2"),
        (3, "--on-policy 0.5 --max-new-tokens 6 --accumulate 2"),
    ],
)
def test_ranks_train_as_one_process_with_all_their_rows(job, documents, ranks, flags):
    command = f"train --teacher teacher --student student --tokens docs --seq-len 96 {flags}"
    command += F32
    job.alone(f"{command} --steps 4 --batch {2 * ranks} --out one")
    out, err = finish(job.distill(ranks, f"{command} --steps 4 --batch 2 --out many"))
    assert_same_run("many", "one")
    assert out == "many: the student after 4 steps\n" and err.count("device: ") == 1
    assert Path("many/best").exists() == Path("one/best").exists()


def test_torchrun(job):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        place = f"--master-addr 127.0.0.1 --master-port {unused.getsockname()[1]}"
    launcher = f"{sys.executable} -m torch.distributed.run {place} --no-python --nproc-per-node"
    # torchrun cannot connect ranks on the CPU.
    ranks = 2 if job.device == "cuda" else 1
    command = f"{NEW} --steps 5 {F32}"
    job.alone(f"{command} --batch 4 --out one")
    finish(job.distill(ranks, f"{command} --batch {4 // ranks} --out many", launcher=launcher))
    assert_same_run("many", "one")


@pytest.mark.parametrize("tokens", ["docs", "tokens"])
def test_cache_and_eval_give_what_one_process_gives(job, documents, tokens):
    given = f"--teacher teacher --tokens {tokens} --seq-len 88 --batch 2"
    cache = f"cache {given} --top-k 4 --samples 3 --shard-rows 500 --out"
    job.alone(f"{cache} one")
    finish(job.distill(3, f"{cache} many"))
    shards = sorted(path.name for path in Path("one").iterdir())
    for name in shards[2:]:  # It goes on with other ranks, as after an interruption.
        Path("many", name).unlink()
    finish(job.distill(2, f"{cache} many"))
    assert len(shards) > 2
    for name in shards:
        torch.testing.assert_close(load_file(f"many/{name}"), load_file(f"one/{name}"))

    expected = json.loads(job.alone(f"eval --model student {given}"))
    out, _ = finish(job.distill(3, f"eval --model student {given} --json scores"))
    assert json.loads(out) == pytest.approx(expected, rel=1e-9)
    assert Path("scores").read_text() == out


def test_generate_gives_what_one_process_gives(job, documents):
    command = (
        f"generate --model teacher --tokens docs --max-new-tokens 9 --num-answers 2 {F32} --out"
    )
    said = job.alone(f"{command} one")
    out, _ = finish(job.distill(3, f"{command} many --batch 5"))
    assert Path("many").read_text() == Path("one").read_text()
    assert out.replace("many", "one") == said


def test_a_run_survives_kills_and_other_numbers_of_ranks(job):
    command = f"{NEW} --steps 400 --save-every 7 --lr 1e-4 --resume {F32}"
    job.alone(f"{command} --batch 6 --out one")
    for ranks, victim, more in ((2, 0, "--batch 3"), (3, 2, "--batch 1 --accumulate 2")):
        done, process = lines("cut"), job.distill(ranks, f"{command} {more} --out cut")
        wait_until(process, lambda done=done: lines("cut") > done + 20)
        job.signal(victim, signal.SIGKILL)
        process.communicate(timeout=30)
        assert process.returncode != 0
    message = the_error(job.distill(2, f"{command} --batch 2 --out cut"))
    assert "a step had 6 rows, but the ranks × --batch × --accumulate are 4" in message
    finish(job.distill(4 if job.device == "cpu" else 2, "train --resume --out cut"))
    assert_same_run("cut", "one")


def passes_on_sigusr1(job):
    """Ubuntu 24.04's mpirun may swallow it, whatever the program."""
    script = "trap 'exit 0' USR1; touch ready; for i in $(seq 50); do sleep 0.1; done; exit 1"
    process = job.start(1, "/bin/sh", "-c", script)
    wait_until(process, Path("ready").exists)
    process.send_signal(signal.SIGUSR1)
    process.communicate(timeout=60)
    return process.returncode == 0


@pytest.mark.parametrize("whom", ["a rank", "every rank", "mpirun"])
def test_a_signal_saves_and_stops_all(job, whom):
    if whom == "mpirun" and not passes_on_sigusr1(job):
        pytest.skip("this mpirun passes no SIGUSR1 on, even to a shell")
    process = job.distill(3, f"{FOREVER} --save-every 1000000")
    wait_until(process, lambda: lines("run") > 3)
    if whom == "a rank":
        job.signal(2, signal.SIGINT)
    elif whom == "every rank":
        job.signal(2, signal.SIGSTOP)  # None can end before each has had its signals.
        for rank in (0, 1, 0, 1, 2):
            job.signal(rank, signal.SIGUSR1)
            time.sleep(0.02)
        job.signal(2, signal.SIGCONT)
    else:
        process.send_signal(signal.SIGUSR1)
    _, err = finish(process, 130)
    assert err.count(f"stopped after step {lines('run')};") == 1
    assert load_file("run/checkpoint.safetensors")["step"] == lines("run")


def test_a_rank_that_is_stuck_ends_the_others_at_the_timeout(job):
    timeout = 2 if job.device == "cpu" else 20  # NCCL's start is within it too.
    process = job.distill(2, f"{FOREVER} --save-every 2 --timeout {timeout}")
    wait_until(process, lambda: lines("run") > 3)
    job.signal(1, signal.SIGSTOP)
    began = time.monotonic()
    _, err = process.communicate(timeout=60)
    assert process.returncode == 1 and time.monotonic() - began > timeout - 1
    assert f"has waited {timeout} s for the other ranks" in err
    assert load_file("run/checkpoint.safetensors")["step"] > 0
    with contextlib.suppress(ProcessLookupError):
        job.signal(1, signal.SIGKILL)


def test_one_rank_names_a_changed_file_and_all_save(job):
    process = job.distill(3, FOREVER)
    wait_until(process, lambda: lines("run") > 3)
    with Path("tokens").open("r+b") as tokens:
        tokens.write(b"\1\0")
    message = the_error(process)
    assert "rank " in message and "tokens: this file has changed" in message
    assert load_file("run/checkpoint.safetensors")["step"] == lines("run") > 0


@pytest.fixture
def slow_disk(monkeypatch):
    """A checkpoint then takes three seconds to get its name."""
    code = """#include <fcntl.h>
        #include <stdio.h>
        #include <string.h>
        #include <unistd.h>
        int rename(const char* from, const char* to) {
          if (strstr(to, "checkpoint")) for (int i = 0; i < 30; ++i) usleep(100000);
          return renameat(AT_FDCWD, from, AT_FDCWD, to);
        }"""
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", "slow.so"], input=code, text=True, check=True
    )
    monkeypatch.setenv("LD_PRELOAD", str(Path("slow.so").absolute()))


def test_a_save_does_not_count_against_the_timeout(job, slow_disk):
    if job.device == "cuda":
        pytest.skip("NCCL's start takes longer than this timeout")
    finish(job.distill(2, f"{NEW} --steps 2 --timeout 2 --out run"))


def test_ctrl_c_through_mpirun_saves(job, slow_disk):
    launcher = MPIRUN.replace("--mca odls_base_sigkill_timeout 0", "-n")
    process = job.distill(2, FOREVER, launcher=launcher)
    wait_until(process, lambda: lines("run") > 3)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert load_file("run/checkpoint.safetensors")["step"] == lines("run")


def test_local_ranks_listen_on_loopback_alone(job, monkeypatch):
    monkeypatch.delitem(LOOPBACK, "NCCL_SOCKET_IFNAME")
    launcher = MPIRUN.replace("--mca pml ob1 --mca btl self,vader", "") + " -n"
    process = job.distill(2, FOREVER, launcher=launcher)
    wait_until(process, lambda: lines("run") > 3)
    pids = [(job.folder / f"pid{rank}").read_text().strip() for rank in range(2)]
    opened = {
        os.readlink(fd)
        for pid in pids
        for fd in Path(f"/proc/{pid}/fd").iterdir()
        if fd.is_socket()
    }
    tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
    sockets = [
        fields
        for fields in map(str.split, tables.splitlines())
        if f"socket:[{fields[9]}]" in opened
    ]
    assert sockets  # Each rank is connected to mpirun.
    listening = {fields[1].split(":")[0] for fields in sockets if fields[3] == "0A"}
    assert listening <= {"0100007F", "00000000000000000000000001000000"}


def test_a_loss_that_is_not_finite_is_said_once(job):
    message = the_error(job.distill(2, f"{FOREVER} --save-every 1 --lr 1e30 --warmup 0"))
    assert "the last checkpoint stands" in message


def test_refusals_are_said_once_and_change_nothing(job):
    job.alone(f"{NEW} --steps 1 --out run")
    before = snapshot()
    assert "the folder is not empty" in the_error(job.distill(2, FOREVER))
    assert "absent" in the_error(job.distill(2, "eval --model absent --tokens tokens"))
    cache = "cache --teacher run --tokens tokens --top-k 51 --seq-len 16 --out cache"
    assert "51" in the_error(job.distill(2, cache))
    sweep = f'{BIN}/fusel-distill {NEW} --device {job.device} --out "run$OMPI_COMM_WORLD_RANK"'
    assert "WORLD_SIZE=1" in the_error(job.start(2, "/bin/sh", "-c", sweep))
    assert snapshot() == before


def test_what_comes_before_the_ranks_meet_is_said_once(job):
    assert finish(job.start(3, "fusel-distill", "--version"))[0].count("built with") == 1
    assert "distil" in the_error(job.start(3, "fusel-distill", "distil"))
    _, err = job.distill(3, f"{FOREVER} --timeout 0").communicate(timeout=60)
    assert err.count("--timeout") == 1


@pytest.mark.parametrize(
    "command",
    ["train --student teacher --out run", "cache --top-k 4 --out run", "eval --model teacher"],
)
def test_ranks_with_other_files_at_one_path_are_refused(job, command):
    for rank in range(2):
        torch.manual_seed(rank)
        save_tiny(CONFIGS["qwen3"], f"disk{rank}/teacher")
    flags = f"{command} --teacher teacher --tokens ../tokens --seq-len 16 --device {job.device}"
    script = f"cd disk$OMPI_COMM_WORLD_RANK; exec {BIN}/fusel-distill {flags}"
    assert "rank 1: its models, tokens" in the_error(job.start(2, "/bin/sh", "-c", script))


def test_a_command_that_is_not_divided_runs_once(job):
    job.alone(f"{NEW} --steps 1 --out run")
    out, _ = finish(job.start(2, "fusel-distill", "export", "--run", "run", "--out", "model"))
    assert out == "model: the student after 1 steps\n"
