"""No command replaces or deletes what fusel did not write."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import (
    BIN,
    STORED,
    TRAIN,
    disk_with_room,
    distill,
    log,
    prepare,
    refused,
    snapshot,
    start,
    wait_until,
)
from models import TEXT, edit_json, save_gpt2

pytestmark = pytest.mark.usefixtures("token_file")
CACHE = "cache --teacher teacher --tokens tokens --seq-len 16"
STUDENT = "train --layers 1 --width 8 --seq-len 16 --steps 2"


def test_a_folder_with_another_model_is_no_output():
    save_gpt2("teacher")
    distill(CACHE, "--out", "cache")
    distill(STUDENT, "--cache", "cache", "--out", "run")
    assert "another model" in refused(
        STUDENT, "--cache", "cache", "--out", "teacher", "--overwrite"
    )
    assert "holds a model" in refused(CACHE, "--out", "teacher")
    assert "holds a model" in refused(
        "import --vocab-size 12 --out run --input", STORED / "lines.jsonl"
    )
    assert "did not write" in refused("export --run run --out teacher --overwrite")

    distill(TRAIN, "--steps", 1, "--out", "own")
    distill("cache --teacher own --tokens tokens --out of_own")
    assert "the teacher of" in refused(STUDENT, "--cache", "of_own", "--out", "own", "--overwrite")


@pytest.mark.parametrize(
    "name",
    ["tokenizer.json", "log.jsonl", "checkpoint.safetensors", "pytorch_model.bin", "config.json"],
)
def test_overwrite_refuses_a_file_of_the_users(name):
    Path(name).write_text('{"step": 1, "loss": 2}\n')
    refused(TRAIN, "--steps", 1, "--out", ".", "--overwrite")
    Path(name).rename("notes")
    distill(TRAIN, "--steps", 1, "--out", ".", "--overwrite")
    assert Path("notes").exists()


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("manifest", [True, False])
def test_a_file_that_was_changed_in_a_run_is_kept(flag, name, manifest):
    save_gpt2("teacher")
    command = f"{STUDENT} --teacher teacher --tokens tokens --out run"
    distill(command)
    if name.endswith(".json"):
        edit_json(f"run/{name}", lambda content: content.update(mine=1))
    else:
        shutil.copy(f"teacher/{name}", "run")
    if not manifest:
        Path("run/.fusel-files.json").unlink()
    assert "did not write" in refused(command, flag)


def test_overwrite_removes_its_own_old_files_and_keeps_the_users():
    save_gpt2("teacher")
    distill(f"{STUDENT} --teacher teacher --tokens tokens --out run")
    Path("run/chat_template.jinja").write_text("mine")
    Path("run/model.safetensors.partial").write_text("mine")
    Path("run/.checkpoint.safetensors.0.fusel-partial").write_text("left by a kill")
    assert "chat_template.jinja" in distill(
        TRAIN, "--steps", 3, "--out", "run", "--overwrite", stderr=True
    )
    assert sorted(os.listdir("run")) == [
        ".fusel-files.json",
        "chat_template.jinja",
        "checkpoint.safetensors",
        "config.json",
        "log.jsonl",
        "model.safetensors",
        "model.safetensors.index.json",
        "model.safetensors.partial",
        "run.toml",
    ]
    assert log("run", "step") == [1, 2, 3]


def test_the_old_run_stays_until_the_new_one_has_a_checkpoint():
    distill(TRAIN, "--steps", 2, "--out", "run")
    before = snapshot("run")
    assert "earlier run" in distill(TRAIN, "--out", "run", "--overwrite", "--lr", 6e40, status=1)
    assert "no checkpoint yet" in distill(TRAIN, "--out", "new", "--lr", 6e40, status=1)

    full = distill(
        TRAIN,
        "--steps",
        1,
        "--out",
        "run",
        "--overwrite",
        status=1,
        preexec_fn=disk_with_room(5000),
    )
    assert "too large" in full
    assert snapshot("run") == before


def test_json_replaces_only_an_earlier_result():
    save_gpt2("m")
    command = "eval --model m --tokens tokens --seq-len 16 --json"
    for name in ("m/config.json", "m/model.safetensors", "tokens"):
        assert "would overwrite" in refused(command, name)
    assert "No such file" in refused(command, "missing/scores.json")
    for _ in range(2):
        assert json.loads(distill(command, "s.json")) == json.loads(Path("s.json").read_text())
    assert distill(command, "/dev/stdout").count("nll") == 2


def test_a_result_that_cannot_be_printed_is_an_error():
    distill(TRAIN, "--steps", 1, "--out", "m")
    with open("/dev/full", "w") as full:
        command = [
            BIN / "fusel-distill",
            *["eval", "--model", "m", "--tokens", "tokens", "--device", "cpu"],
        ]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and "No space left" in done.stderr


def test_a_read_only_folder_is_named():
    Path("out").mkdir(mode=0o555)
    # Root may write anywhere, unless it gives up that capability.
    plain_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*plain_user, BIN / "fusel-distill", *TRAIN.split(), "--out", "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "out/config.json: Permission denied" in done.stderr


def test_a_cache_has_one_writer():
    save_gpt2("teacher")
    Path("long").write_bytes(Path("tokens").read_bytes() * 1000)
    command = "cache --teacher teacher --tokens long --seq-len 16 --shard-rows 4000 --out cache"
    process = start(command)
    wait_until(process, Path("cache/shard-00000.safetensors").exists)
    assert "another run" in distill(command, status=1)
    importing = "import --vocab-size 12 --out cache --input"
    assert "another run" in distill(importing, STORED / "lines.jsonl", status=1)
    process.kill()
    process.wait()


def test_prepare_replaces_only_a_token_file_and_does_so_whole():
    save_gpt2("m")
    Path("text").write_text(TEXT)
    before = snapshot()
    for flags in ("--out m/tokenizer.json", "--out new --held-out tokens"):
        assert "no token file" in prepare(f"--model m --text text {flags}", status=1)
    assert snapshot() == before

    prepare("--model m --text text --out ids")
    before = snapshot()
    with open("ids", "rb") as mapped:
        Path("text").write_text("short")

        again = "--model m --text text --out ids --overwrite"
        assert "too large" in prepare(again, status=1, preexec_fn=disk_with_room(500))
        assert snapshot() == before | {Path("text"): b"short"}
        prepare(again)
        assert mapped.read() == before[Path("ids")] != Path("ids").read_bytes()
