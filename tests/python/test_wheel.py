"""What pip installs beside the Python modules."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TRAIN, log, run

SCRIPTS = Path(sys.executable).parent


def test_the_commands_run(token_file):
    run(SCRIPTS / "fusel-distill", *TRAIN.split(), "--steps", 2, "--out", "out", "--device", "cpu")
    assert log("out", "step") == [1, 2]
    assert "--data" in run(SCRIPTS / "fusel-prepare", "--help")
    assert "absent" in run(SCRIPTS / "fusel-distill", "export", "--run=absent", "--out=x", status=1)


def test_the_version_names_the_libraries_that_are_loaded():
    bare = {name: x for name, x in os.environ.items() if name != "LD_LIBRARY_PATH"}
    text = run(sys.executable, "-m", "fusel", env=bare)
    assert f"torch {torch.__version__.split('+')[0]}" in text
    assert run(SCRIPTS / "fusel-distill", "--version", env=bare) in text
    assert "\nbuilt with " in text and "\ncpu: " in text and "\ncuda" in text
    wheels = Path(torch.__file__).parents[1] / "nvidia"
    if "nvcc" in text.split("\ncpu")[0] and (wheels / "cudnn").exists():
        assert f" from {wheels}/cudnn/lib/libcudnn.so.9\n" in text
        assert f" from {wheels}/nccl/lib/libnccl.so.2\n" in text


def test_a_pytorch_without_dlpacks_c_functions_passes_the_same_tests():
    """PyTorch 2.8 is one."""
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        pytest.skip("this is such a PyTorch")
    hide = "import torch, pytest; torch.Tensor.__dlpack_c_exchange_api__ = None"
    code = f"{hide}; raise SystemExit(pytest.console_main())"
    flags = ["-q", "-x", "-p", "no:cacheprovider"]
    tests = ROOT / "tests/python/test_torch_losses.py"
    subprocess.run([sys.executable, "-c", code, *flags, tests], check=True)
