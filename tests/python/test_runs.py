"""Runs of fusel-distill that are interrupted, resumed or mistaken."""

import array
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from conftest import (
    STORED,
    TRAIN,
    disk_with_room,
    distill,
    lines,
    log,
    refused,
    start,
    wait_until,
    weights,
)
from safetensors.torch import load_file

pytestmark = pytest.mark.usefixtures("token_file")


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_resume_after_kill_reaches_the_same_bits(dtype):
    command = f"{TRAIN} --steps 900 --accumulate 2 --save-every 3 --dtype {dtype}"
    distill(command, "--out", "whole")
    moments = random.Random(0)
    for step in (1, 20, 50, 90, 140, 200):
        process = start(f"{command} --out cut --resume")
        wait_until(process, lambda step=step: lines("cut") >= step)
        time.sleep(moments.random() / 200)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    distill(command, "--out", "cut", "--resume")
    assert weights("cut") == weights("whole")
    assert log("cut", "loss") == log("whole", "loss")
    assert log("whole", "loss")[-1] < 1


def test_ctrl_c_saves_and_a_folder_has_one_run_at_a_time():
    command = f"{TRAIN} --steps 1000000 --save-every 1000000 --out run"
    process = start(command)
    wait_until(process, lambda: lines("run") >= 5)
    assert "another run" in distill(command, "--resume", status=1)
    process.stderr.close()  # as a `tee` that got the same Ctrl-C would
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert Path("run/checkpoint.safetensors").exists()
    assert "another --lr" in distill(command, "--resume", "--lr", 0.1, status=1)


def test_full_disk_leaves_the_checkpoint():
    command = f"{TRAIN} --steps 1000000 --save-every 2 --out run"
    process = start(command)
    wait_until(process, lambda: lines("run") >= 3)
    process.terminate()
    process.wait()
    before = Path("run/checkpoint.safetensors").read_bytes()

    assert "too large" in distill(
        command, "--resume", status=1, preexec_fn=disk_with_room(len(before) // 2)
    )
    assert Path("run/checkpoint.safetensors").read_bytes() == before
    assert sorted(path.name for path in Path("run").iterdir()) == [
        "checkpoint.safetensors",
        "log.jsonl",
        "run.toml",
    ]


def test_loss_that_is_not_finite_stops_the_run():
    message = distill(TRAIN, "--out", "run", "--lr", 1e30, "--save-every", 1, status=1)
    assert "last checkpoint stands" in message
    assert not Path("run/model.safetensors").exists()


def test_no_run_is_overwritten_unasked():
    distill(TRAIN, "--steps", 2, "--out", "run")
    before = weights("run")
    assert "--overwrite" in distill(TRAIN, "--steps", 3, "--out", "run", status=1)
    assert "z_loss" in distill(TRAIN, "--out", "run", "--overwrite", "--z-loss=-1", status=1)
    assert "also an input" in distill(
        TRAIN, "--teacher", "run", "--out", "run", "--overwrite", status=1
    )
    Path("run/checkpoint.safetensors").unlink()
    assert "no run to resume" in distill(TRAIN, "--out", "run", "--resume", status=1)
    assert weights("run") == before
    own_config = "train --tokens tokens --student run/config.json --out run --overwrite"
    assert "also an input" in distill(own_config, status=1)
    Path("one").write_bytes(bytes(2))
    assert "one: at least 2" in distill(f"{TRAIN} --out new --eval-tokens one", status=1)
    distill(TRAIN, "--steps", 1, "--out", "run", "--overwrite")
    assert log("run", "step") == [1]


def test_ways_to_one_objective_agree():
    distill(TRAIN, "--steps", 100, "--out", "teacher")
    distill("cache --teacher teacher --tokens tokens --out cache --max-tokens 17 --top-k 50")
    Path("few").write_bytes(Path("tokens").read_bytes()[:34])
    student = "train --layers 1 --width 8 --steps 5 --seq-len 16 --divergence jsd --hard-weight 0.3"
    distill(f"{student} --teacher teacher --tokens few --out live --method dense")
    distill(f"{student} --cache cache --out cached")
    assert log("cached", "loss") == pytest.approx(log("live", "loss"), rel=1e-5)

    distill(f"{TRAIN} --steps 5 --out one")
    distill(TRAIN.replace("--batch 4", "--batch 1 --accumulate 4 --steps 5 --out four"))
    assert log("four", "loss") == pytest.approx(log("one", "loss"), rel=1e-5)
    assert "temperature 1" in distill(f"{student} --cache cache --out x --temperature 2", status=1)


def test_a_cache_with_samples_teaches_as_the_live_teacher_does():
    distill(TRAIN, "--steps", 100, "--lr", 0.01, "--out", "teacher")

    def first_step(name, source):
        one_step = "--layers 1 --width 8 --steps 1 --seq-len 1000 --clip 1e9"
        distill(f"train {source} {one_step} --out {name}")
        state = load_file(f"{name}/checkpoint.safetensors")
        return log(name, "loss")[0], state["optimizer.model.embed_tokens.weight.moment1"]

    cache = "cache --teacher teacher --tokens tokens --seq-len 1001 --max-tokens 1001"
    cache += " --temperature 2 --top-k 1"
    distill(f"{cache} --samples 32 --out sampled")
    distill(f"{cache} --out top")
    Path("few").write_bytes(Path("tokens").read_bytes()[:2002])
    loss, dense = first_step(
        "live", "--teacher teacher --tokens few --temperature 2 --divergence cross_entropy"
    )
    sampled, top = (first_step(f"{name}-run", f"--cache {name}") for name in ("sampled", "top"))
    assert sampled[0] == pytest.approx(loss, rel=1e-3)
    assert (sampled[1] - dense).norm() < 0.1 * (top[1] - dense).norm()
    # The other divergences have only the top k.
    jsd = [
        first_step(f"{name}-jsd", f"--cache {name} --divergence jsd") for name in ("sampled", "top")
    ]
    assert jsd[0][1].equal(jsd[1][1])
    assert "another --samples" in distill(f"{cache} --samples 8 --out sampled", status=1)


@pytest.mark.parametrize(
    "flags, sizes", [("", [16, 32]), ("--top-k 32", [32]), ("--samples 0", [16])]
)
def test_a_cache_has_samples_unless_its_top_k_is_given(flags, sizes):
    distill(TRAIN, "--steps", 1, "--out", "teacher")
    distill(f"cache --teacher teacher --tokens tokens --seq-len 16 --out cache {flags}")
    shard = load_file("cache/shard-00000.safetensors")
    assert [shard[name].shape[1] for name in ("ids", "samples") if name in shard] == sizes


def test_imported_sequences_share_a_row():
    distill("import --out cache --vocab-size 12 --input", STORED / "lines.jsonl")
    said = distill("train --cache cache --layers 1 --width 2 --steps 1 --out run", stderr=True)
    assert "2 documents in 1 rows" in said


@pytest.mark.parametrize("samples", [0, 5])
def test_cache_goes_on_after_an_interruption(samples):
    distill(TRAIN, "--steps", 1, "--out", "teacher")
    command = (
        "cache --teacher teacher --tokens tokens --seq-len 70 --batch 1 --shard-rows 500 --out"
    )
    distill(command, "whole", "--samples", samples)
    shutil.copytree("whole", "cut")
    shards = sorted(path.name for path in Path("whole").iterdir())
    for name in shards[2:]:
        Path("cut", name).unlink()
    first = Path("cut", shards[0]).stat().st_ino
    distill(command, "cut")
    assert Path("cut", shards[0]).stat().st_ino == first
    assert all(
        Path("cut", name).read_bytes() == Path("whole", name).read_bytes() for name in shards
    )
    assert "another source" in distill(command, "cut", "--top-k", 3, status=1)

    command = "cache --teacher teacher --tokens long --max-tokens 4000 --out of_long"
    Path("long").write_bytes(bytes(3_000_000))
    distill(command)
    Path("long").write_bytes(bytes(5000) + b"\1" + bytes(2_994_999))
    assert "another source" in distill(command, status=1)


def test_cache_teaches_a_narrower_student():
    command = "train --steps 1 --out run --student config.json --cache"
    Path("config.json").write_text(
        '{"model_type": "gpt2", "vocab_size": 7, "n_embd": 2, "n_head": 1}'
    )
    assert "vocabulary of 12" in distill(command, STORED / "cache-v1", status=1)
    assert "has token 6" in distill(command, STORED / "cache-v1", "--vocab-size", 6, status=1)
    distill(command, STORED / "cache-v1", "--vocab-size", 7)


def test_import_names_a_token_outside_the_vocabulary():
    message = distill("import --out cache --vocab-size 7 --input", STORED / "lines.jsonl", status=1)
    assert message.count("\n") == 1
    assert "lines.jsonl:" in message and "outside [-1, 6]" in message


def test_checkpoint_of_version_1_still_resumes():
    shutil.copytree(STORED / "run-v1", "run")
    command = "train --layers 1 --width 2 --steps 3 --lr 0.1 --cache"
    distill(command, STORED / "cache-v1", "--resume", "--out", "run")
    assert log("run", "step") == [2, 3]
    assert log("run", "loss") == pytest.approx([0.9437878, 0.8274191], rel=1e-5)


def test_bf16_gradients_accumulate_in_f32():
    """Every window is the same, so every way to batch them has the same true gradient."""
    Path("same").write_bytes(array.array("H", list(range(20, 36)) * 256 + [20]).tobytes())
    distill(TRAIN, "--steps", 1, "--dtype", "bf16", "--out", "start")

    def gradient(name, flags):
        one_step = "train --tokens same --student start --seq-len 16 --steps 1 --clip 1e9"
        distill(f"{one_step} --out {name} {flags}")
        state = load_file(f"{name}/checkpoint.safetensors")
        return torch.cat([state[key].flatten() for key in sorted(state) if "moment1" in key])

    exact = gradient("exact", "--batch 256")
    at_once = gradient("at_once", "--batch 256 --dtype bf16")
    in_parts = gradient("in_parts", "--batch 1 --accumulate 256 --dtype bf16")
    assert (in_parts - exact).norm() < 2 * (at_once - exact).norm()


def test_weight_decay_shrinks_only_matrices():
    Path("c.json").write_text('{"model_type": "gpt2", "vocab_size": 50, "n_embd": 4, "n_head": 1}')
    command = "train --tokens tokens --student c.json --seq-len 8 --steps 1 --lr 0.1"
    distill(command, "--out", "plain", "--weight-decay", 0)
    distill(command, "--out", "decayed", "--weight-decay", 0.5)
    plain, decayed = (load_file(f"{name}/model.safetensors") for name in ("plain", "decayed"))
    assert all(torch.equal(x, decayed[name]) == (x.dim() == 1) for name, x in plain.items())


def test_unfinished_run_is_exported_while_it_goes_on():
    process = start(f"{TRAIN} --steps 1000000 --save-every 2 --out run")
    wait_until(process, lambda: lines("run") >= 3)
    assert "the student after" in distill("export --run run --out early")
    process.terminate()
    process.wait()
    assert "--overwrite" in refused("export --run run --out early --dtype bf16")
    assert "also an input" in refused("export --run run --out run --overwrite")
    distill("export --run run --out early --overwrite")
    saved = load_file("run/checkpoint.safetensors")
    assert all(
        x.equal(saved[f"model.{name}"]) for name, x in load_file("early/model.safetensors").items()
    )
    distill("eval --model early --tokens tokens")
