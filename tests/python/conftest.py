import array
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

ROOT = Path(__file__).parents[2]
BIN = Path(os.environ.get("FUSEL_BIN", ROOT / "build/release/bin"))

# In PyTorch 2.8, gloo's reduce-scatter sums when it is asked for a mean.
GLOO_AVERAGES = torch.__version__ >= "2.9"
STORED = ROOT / "tests/stored"
TRAIN = "train --tokens tokens --vocab-size 50 --layers 1 --width 16 --seq-len 16 --batch 4"


def run(program, *args, status=0, stderr=False, **options):
    """Returns stderr if it must fail or is asked to, and else stdout."""
    done = subprocess.run(
        [BIN / program, *map(str, args)], capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == status, done.stderr
    return done.stderr if status or stderr else done.stdout


def distill(command, *more, **options):
    device = [] if command.startswith(("import", "export")) else ["--device", "cpu"]
    return run("fusel-distill", *command.split(), *more, *device, **options)


def refused(command, *more, **options):
    """The one line with which fusel-distill refuses a command, having changed no file."""
    before = snapshot()
    message = distill(command, *more, status=1, **options)
    assert message.count("\n") == 1, message
    assert snapshot() == before
    return message


def prepare(flags, **options):
    return run(sys.executable, ROOT / "tools/distill/prepare.py", *flags.split(), **options)


def prepare_here(flags):
    """The same in this process, which has imported transformers already. It raises SystemExit."""
    from fusel_prepare.command import main

    with mock.patch("sys.argv", ["fusel-prepare", *flags.split()]):
        main()


def disk_with_room(size):
    """A preexec_fn after which no file can grow past this many bytes."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def snapshot(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def start(command, **options):
    flags = [*command.split(), "--device", "cpu"]
    return subprocess.Popen([BIN / "fusel-distill", *flags], stderr=subprocess.PIPE, **options)


def wait_until(process, condition):
    while not condition():
        assert process.poll() is None
        time.sleep(0.001)


def lines(folder):
    log = Path(folder, "log.jsonl")
    return log.read_text().count("\n") if log.exists() else 0


def records(folder):
    return [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]


def log(folder, key):
    return [record[key] for record in records(folder)]


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def read_json(path):
    return json.loads(Path(path).read_text())


@pytest.fixture
def token_file(in_scratch_folder):
    Path("tokens").write_bytes(array.array("H", [i * i % 47 for i in range(3000)]).tobytes())


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        assert os.environ.get("FUSEL_REQUIRE_GPU") != "1", "there is no GPU"
        pytest.skip("there is no GPU")
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def one_gpu(monkeypatch):
    """With more, a trainer would wrap the model in DataParallel."""
    count = property(lambda args: int(not args.use_cpu))
    monkeypatch.setattr("transformers.TrainingArguments.n_gpu", count)
