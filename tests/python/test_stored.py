"""What the release with checkpoint version 1 stored still opens, and resumes as it did there.

In tests/stored/runs-v1, that release stopped a run of each family after step 4 of 8 and then
finished it. `teacher` is one of its finished runs, and `cache` one of its caches.
"""

import shutil

import pytest
import torch
from conftest import ROOT, distill
from safetensors.torch import load_file

COMMON = "--steps 8 --save-every 4 --batch 2 --seq-len 8 --lr 0.03 --weight-decay 0.5"
RUNS = {
    "gpt2": "--tokens tokens.bin",
    "llama": "--teacher teacher --tokens tokens.bin --dtype bf16 --accumulate 3",
    "qwen2": "--cache cache --hard-weight 0.5",
}


@pytest.fixture(autouse=True)
def stored(in_scratch_folder):
    shutil.copytree(ROOT / "tests/stored/runs-v1", ".", dirs_exist_ok=True)


def resume(family, *more, **options):
    student = f"--student {family}/student.json --out {family}/interrupted"
    return distill(f"train {student} {COMMON} {RUNS[family]} --resume", *more, **options)


@pytest.mark.parametrize("family", RUNS)
def test_run_resumes_to_the_same_weights(family):
    resume(family)
    expected = load_file(f"{family}/finished.safetensors")
    found = load_file(f"{family}/interrupted/model.safetensors")
    # Another processor may round otherwise. Decaying a norm or not moves it by 3e-2.
    torch.testing.assert_close(found, expected, rtol=0, atol=4e-3 if family == "llama" else 1e-5)
