"""Damaged, foreign and mistaken inputs are refused by name."""

import gzip
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import STORED, TRAIN, distill, log, prepare, refused, run
from models import TEXT, edit_json, save_gpt2
from safetensors import safe_open
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.usefixtures("token_file")
SHORT = "--seq-len 16 --steps 2"


def rewrite(path, change, keep_checksum=False):
    with safe_open(path, "pt") as file:
        metadata = {
            k: v for k, v in file.metadata().items() if keep_checksum or "checksum" not in k
        }
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata)


def test_damage_to_a_shard_or_a_checkpoint():
    save_gpt2("teacher")
    distill("cache --teacher teacher --tokens tokens --seq-len 16 --out cache")
    command = f"train --cache cache --layers 1 --width 8 {SHORT} --out run --resume"
    distill(command)
    places = random.Random(0)
    for path in (Path("cache/shard-00000.safetensors"), Path("run/checkpoint.safetensors")):
        whole = path.read_bytes()
        half = len(whole) // 2
        cases = [whole[:half] + bytes(len(whole) - half), whole[:half]]
        for at in places.sample(range(8 + int.from_bytes(whole[:8], "little"), len(whole)), 10):
            cases.append(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        for damaged in cases:
            path.write_bytes(damaged)
            assert f"{path}: " in refused(command)
        path.write_bytes(whole)
        rewrite(path, lambda _: None, keep_checksum=True)  # Another writer's order is no damage.
        distill(command)
        rewrite(path, lambda _: None)
        distill(command)


@pytest.mark.parametrize("step", [-5, 3, 0.5])
def test_checkpoint_with_an_impossible_step(step):
    distill(TRAIN, "--steps", 2, "--out", "run")
    rewrite("run/checkpoint.safetensors", lambda all: all.update(step=torch.tensor(step)))
    assert "its step" in refused(TRAIN, "--steps", 2, "--out", "run", "--resume")


def test_one_changed_weight_makes_another_model():
    Path("c.json").write_text(
        '{"model_type": "llama", "vocab_size": 9000, "hidden_size": 64, '
        '"intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}'
    )
    distill(f"train --tokens tokens --student c.json {SHORT} --out first")
    shutil.copytree("first", "second")
    rewrite("second/model.safetensors", lambda all: all["model.norm.weight"][5].add_(1))
    caching = "cache --tokens tokens --max-tokens 20 --out cache --teacher"
    distill(caching, "first")
    assert "another source" in refused(caching, "second")
    for flag in ("--student", "--teacher"):
        sizes = "--layers 1 --width 8" if flag == "--teacher" else ""
        command = f"train --tokens tokens {SHORT} {sizes} --resume --out run{flag} {flag}"
        distill(command, "first")
        assert f"another {flag}" in refused(command, "second")


def test_ids_as_numpy_saves_them():
    distill(TRAIN, "--steps", 1, "--out", "m")
    ids = np.fromfile("tokens", np.uint16)
    command = "eval --model m --tokens"
    expected = distill(command, "tokens")
    for dtype in (np.uint32, np.int64):
        bits = 8 * dtype().itemsize
        ids.astype(dtype).tofile("bare")
        assert f"--token-bits {bits}" in refused(command, "bare")
        assert distill(command, "bare", "--token-bits", bits) == expected
        np.pad(ids.reshape(-1, 10), [(0, 0), (0, 30)]).astype(dtype).tofile("padded")
        assert f"--token-bits {bits}" in refused(command, "padded")
    for dtype in (np.uint8, np.uint16, np.int32, np.int64):
        np.save("ids.npy", ids.astype(dtype).reshape(-1, 100))
        assert distill(command, "ids.npy") == expected
    np.savez("ids.npz", ids)
    Path("ids.gz").write_bytes(gzip.compress(ids.tobytes()))
    Path("ids.json").write_text(json.dumps(ids.tolist()))
    Path("wide.txt").write_text(TEXT, "utf-16")
    for name, kind in {
        "ids.npz": ".npz",
        "ids.gz": "gzip",
        "ids.json": "text",
        "wide.txt": "text",
    }.items():
        assert kind in refused(command, name)


def test_tokenizers_that_differ():
    def swap(tokenizer):
        vocab = tokenizer["model"]["vocab"]
        vocab["Line"], vocab["Ġof"] = vocab["Ġof"], vocab["Line"]

    def add_special(tokenizer):
        size = len(tokenizer["model"]["vocab"])
        tokenizer["added_tokens"].append(
            tokenizer["added_tokens"][0] | {"id": size, "content": "<|im_end|>"}
        )

    for folder, change in {"teacher": len, "other": swap, "chat": add_special}.items():
        save_gpt2(folder)
        edit_json(f"{folder}/tokenizer.json", change)
    Path("text").write_text(TEXT + "<|im_end|>")
    prepare("--model chat --text text --out ids")
    distill("cache --teacher teacher --tokens ids --seq-len 16 --out cache")
    commands = [
        f"train {SHORT} --teacher teacher --tokens tokens --out a{{0}} --student {{0}}",
        f"train {SHORT} --cache cache --out b{{0}} --student {{0}}",
        f"train {SHORT} --tokens ids --out c{{0}} --student {{0}}",
        f"train {SHORT} --tokens tokens --eval-tokens ids --out d{{0}} --student {{0}}",
        f"train {SHORT} --cache cache --layers 1 --width 8 --out e{{0}} --tokenizer {{0}}",
        "cache --seq-len 16 --tokens ids --out f{0} --teacher {0}",
        "export --run achat --out g{0} --tokenizer {0}",
        "eval --seq-len 16 --tokens ids --model {0}",
        "eval --seq-len 16 --tokens tokens --teacher teacher --model {0}",
    ]
    for command in commands:
        assert "--allow-tokenizer-mismatch" in refused(command.format("other"))
        distill(command.format("other"), "--allow-tokenizer-mismatch")
        distill(command.format("chat"))

    # A run keeps the tokenizer that it began with.
    resumed = f"train {SHORT} --cache cache --layers 1 --width 8 --out echat --resume"
    assert "tokenizers differ" in refused(resumed, "--tokenizer", "other")
    distill(resumed)
    assert "<|im_end|>" in Path("echat/tokenizer.json").read_text()
    narrow = "import --vocab-size 12 --out h --tokenizer teacher --input"
    assert "has 12 ids" in refused(narrow, STORED / "lines.jsonl")

    damaged = bytearray(Path("ids").read_bytes())
    damaged[2000] ^= 1
    Path("ids").write_bytes(damaged)
    assert "ids: the file is damaged" in refused("eval --tokens ids --model teacher")


@pytest.mark.parametrize(
    ("theirs", "special", "fine"),
    [("<b> <a>", True, False), ("<a> <c>", False, False), ("<a> <c>", True, True)],
)
def test_added_tokens_that_differ(theirs, special, fine):
    for folder, names in (("teacher", theirs), ("student", "<a> <b>")):
        save_gpt2(folder)
        path = Path(folder, "tokenizer.json")
        tokenizer = json.loads(path.read_text())
        for id, name in enumerate(names.split(), 300):
            token = {"id": id, "content": name, "special": special}
            tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | token)
        path.write_text(json.dumps(tokenizer))
    command = "eval --seq-len 16 --tokens tokens --teacher teacher --model student"
    assert "kl" in distill(command) if fine else "tokenizers differ" in refused(command)


@pytest.mark.parametrize(
    ("command", "whose", "longest"),
    [
        ("cache --teacher short --out out", "teacher", 64),
        ("train --teacher short --layers 1 --width 8 --steps 1 --out out", "teacher", 64),
        ("train --student short --steps 1 --out out", "student", 64),
        ("eval --model short", "model", 65),  # A window's last token is only a label.
    ],
)
def test_rows_longer_than_a_models_positions(command, whose, longest):
    save_gpt2("short")
    command += " --tokens tokens --seq-len"
    assert f"the {whose} has 64 positions" in refused(command, longest + 1)
    distill(command, longest)


def test_shards_of_two_imports_do_not_mix():
    good = (STORED / "lines.jsonl").read_text()
    command = "import --vocab-size 12 --shard-rows 1 --input {0}.jsonl --out {1}"
    other = good.replace("-0.25", "-0.5")
    for name, text in {"a": good * 3, "b": good + other * 2, "c": other * 3}.items():
        Path(f"{name}.jsonl").write_text(text)
        distill(command.format(name, name))
    shutil.copy("b/shard-00004.safetensors", "a")
    assert "of another cache" in refused(f"train --cache a {SHORT} --out run")
    Path("b/shard-00000.safetensors").unlink()
    assert "another source" in refused(command.format("c", "b"))
    assert "6 sequences" in distill(command.format("b", "b"))


def test_flags_that_would_be_misread():
    command = "train --tokens tokens --vocab-size 50 --out run"
    for flag in ("--teacher", "--student", "--eval-tokens", "--lr", "--seed"):
        assert f"{flag}: the value is empty" in distill(command, flag, "", status=105)
    assert "both 0" in refused("train --out run --soft-weight 0 --cache", STORED / "cache-v1")
    distill(TRAIN.replace("--batch 4", "--batch 08"), "--steps", "010", "--out", "run")
    assert log("run", "step")[-1] == 10
    assert 'no command "trian"' in run("fusel-distill", "trian", status=1)
    assert run("fusel-distill", "--version").startswith("fusel-distill 0.")
    assert "device: CPU" in distill("eval --model run --tokens tokens", stderr=True)


@pytest.mark.parametrize(
    "flags", ["--layers 1024 --width 8192", "--batch 16777216", "--batch 4096 --accumulate 65536"]
)
def test_what_cannot_fit_is_refused_with_its_size(flags):
    message = refused(f"train --tokens tokens --vocab-size 50 --out run {flags}")
    assert "needs at least" in message and "GiB" in message and "chunk_rows" not in message


def test_import_goes_on_after_a_line_is_mended():
    good = (STORED / "lines.jsonl").read_text()
    command = "import --input lines --vocab-size 12 --shard-rows 1 --out cache"
    Path("lines").write_text(good * 2 + "{oops\n")
    assert "lines:5" in distill(command, status=1)
    first = Path("cache/shard-00000.safetensors").stat().st_ino
    Path("lines").write_text(good.replace("-0.25", "-0.5") * 3)
    assert "another source" in refused(command)
    Path("lines").write_text(good * 3)
    assert "6 sequences" in distill(command)
    assert Path("cache/shard-00000.safetensors").stat().st_ino == first
    for count in (2, 4):
        Path("lines").write_text(good * count)
        assert "another source" in refused(command)


def test_import_takes_only_rows_of_the_caches_temperature():
    command = "import --vocab-size 12 --out cache --input"
    message = refused(command, STORED / "lines.jsonl", "--temperature", 2)
    assert "lines.jsonl:1: these log-probabilities are at temperature 1" in message

    sglang = {
        "input_ids": [1],
        "output_ids": [2],
        "meta_info": {"output_top_logprobs": [[[-1, 2]]]},
    }
    Path("sglang").write_text(json.dumps(sglang))
    assert "pass --generated-temperature" in refused(command, "sglang")
    assert "pass --temperature 0.7" in refused(command, "sglang", "--generated-temperature", 0.7)
    distill(command, "sglang", "--generated-temperature", 0.7, "--temperature", 0.7)


def test_import_says_that_axolotls_prepared_rows_have_no_tail():
    rows = {"input_ids": [1, 2], "target_logprobs": [[0], [0]], "target_token_ids": [[1], [2]]}
    Path("prepared").write_text(json.dumps(rows))
    command = "import --vocab-size 12 --temperature 2 --input prepared --out cache"
    assert "kd_temperature" in refused(command)
    advice = distill(command, "--generated-temperature", 2, stderr=True)
    assert "--tail renormalize_teacher" in advice
