import os
import subprocess
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
BIN = Path(os.environ.get("FUSEL_BIN", ROOT / "build/release/bin"))


def run(program, *args, status=0, **options):
    """Returns stderr if it must fail, and else stdout."""
    done = subprocess.run(
        [BIN / program, *map(str, args)], capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def distill(command, *more, **options):
    device = [] if command.startswith("import") else ["--device", "cpu"]
    return run("fusel-distill", *command.split(), *more, *device, **options)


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
