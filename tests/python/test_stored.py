"""What earlier releases stored still opens whole, and their runs go on.

In tests/stored/runs-v1, the release with checkpoint version 1 stopped a run of each family after
step 4 of 8. The next release finished it from that state, with the arithmetic of its own runs.
`teacher` is a finished run of the first, and `cache` one of its caches.
The folders checksums, documents and completions have a file of each format that came after it.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import STORED, distill, log, read_json, refused
from safetensors.torch import load_file

COMMON = "--steps 8 --batch 2 --seq-len 8 --lr 0.03 --weight-decay 0.5"
RUNS = {
    "gpt2": "--tokens tokens.bin",
    "llama": "--teacher teacher --tokens tokens.bin --dtype bf16 --accumulate 3",
    "qwen2": "--cache cache --hard-weight 0.5",
}


@pytest.fixture(autouse=True)
def stored(in_scratch_folder):
    shutil.copytree(STORED / "runs-v1", ".", dirs_exist_ok=True)


def resume(family, *more, **options):
    student = f"--student {family}/student.json --out {family}/interrupted"
    return distill(f"train {student} {COMMON} {RUNS[family]} --resume", *more, **options)


def assert_finished(family):
    expected = load_file(f"{family}/finished.safetensors")
    found = load_file(f"{family}/interrupted/model.safetensors")
    # Another processor may round otherwise. Decaying a norm or not moves it by 3e-2.
    torch.testing.assert_close(found, expected, rtol=0, atol=4e-3 if family == "llama" else 1e-5)


@pytest.mark.parametrize("family", RUNS)
def test_run_resumes_to_the_same_weights(family):
    resume(family)
    assert_finished(family)


def test_run_takes_its_settings_from_an_old_checkpoint():
    assert "pass that flag" in refused("train --tokens tokens.bin --out llama/interrupted --resume")
    distill("train --teacher teacher --tokens tokens.bin --out llama/interrupted --resume")
    assert_finished("llama")
    assert read_json("llama/interrupted/config.json")["pad_token_id"] == 1
    distill("train --out llama/interrupted --resume --steps 9")


def test_cache_is_finished_with_its_old_hashes():
    command = "cache --teacher teacher --tokens tokens.bin --seq-len 8 --shard-rows 50 --out cache"
    last = Path("cache/shard-00001.safetensors")
    expected = {name: x.clone() for name, x in load_file(last).items()}
    last.unlink()
    assert "another source" in refused(command, "--top-k", 4)
    distill(command, "--top-k", 3)
    torch.testing.assert_close({name: load_file(last)[name] for name in expected}, expected)


def test_teacher_of_an_old_cache_is_no_output():
    command = "train --cache cache --layers 1 --width 2 --seq-len 8 --out teacher --overwrite"
    assert "is the teacher of cache" in refused(command)


def test_finished_run_is_resumed_exported_and_overwritten():
    command = "train --tokens tokens.bin --vocab-size 12 --layers 1 --width 2 --seq-len 8 --lr 0.1"
    weights = Path("teacher/model.safetensors").read_bytes()
    shutil.copytree("teacher", "again")
    distill(f"{command} --steps 3 --out teacher --resume")
    distill("export --run again --out exported")
    for folder in ("teacher", "exported"):
        assert Path(folder, "model.safetensors").read_bytes() == weights
    distill(f"{command} --steps 1 --out again --overwrite")
    assert Path("again/model.safetensors").read_bytes() != weights


def test_files_with_checksums_still_open():
    shutil.copytree(STORED / "checksums", "new")
    resumed = f"train --cache new/cache {COMMON} --layers 1 --width 2 --out new/run-v2 --resume"
    distill(resumed, "--eval-tokens", "new/tokens-v1.bin")
    found = load_file("new/run-v2/model.safetensors")
    torch.testing.assert_close(found, load_file("new/model/model.safetensors"), rtol=0, atol=1e-5)
    assert (
        Path("new/run-v2/tokenizer.json").read_bytes()
        == Path("new/model/tokenizer.json").read_bytes()
    )
    distill("export --run new/run-v2 --out new/model --overwrite")  # Its manifest allows this.


def test_a_checkpoint_of_version_3_goes_on():
    shutil.copytree(STORED / "run-v3", "run")
    expected = load_file("run/finished.safetensors")
    distill("train --teacher teacher --tokens tokens.bin --out run --resume --steps 8")
    torch.testing.assert_close(load_file("run/model.safetensors"), expected, rtol=0, atol=1e-5)


def test_documents_and_their_cache_still_open():
    shutil.copytree(STORED / "documents", "new")
    scores = json.loads(
        distill("eval --model teacher --tokens new/documents-v1.safetensors --seq-len 8")
    )
    assert scores["tokens"] == 6
    distill(
        "train --cache new/cache --layers 1 --width 2 --seq-len 8 --batch 1 --steps 1 --out run"
    )
    assert log("run", "tokens") == [6]  # All three documents are in one row.


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_unfinished_completions_still_go_on(version):
    shutil.copy(STORED / f"completions/{version}.unfinished", ".")
    shutil.copy(STORED / "documents/documents-v1.safetensors", "docs")
    command = "generate --model teacher --tokens docs --max-new-tokens 3 --temperature 0 --out"
    assert "has 2 of the 3 completions" in distill(command, version, stderr=True)
    distill(command, "whole")
    assert Path(version).read_text() == Path("whole").read_text()
