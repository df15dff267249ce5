"""What fusel-distill chooses when it is given only the models and the data."""

import json
import re
import resource
from pathlib import Path

import pytest
import torch
from conftest import TRAIN, distill, log, prepare_here, read_json, records, refused, run
from families import load
from models import STOP, TEXT, chat, read_documents, save_chat_model, save_gpt2, write_lines
from safetensors.torch import load_file

pytestmark = pytest.mark.usefixtures("token_file")
LIVE = "train --teacher teacher --tokens docs"


@pytest.fixture
def documents(in_scratch_folder):
    torch.manual_seed(0)
    save_chat_model("teacher", "llama", num_hidden_layers=6)
    talks = [chat(TEXT[i : i + 5 + i % 7], TEXT[i : i + 20 + i * i % 60]) for i in range(120)]
    write_lines("data.jsonl", [{"messages": talk} for talk in talks])
    prepare_here("--model teacher --data data.jsonl --out docs --held-out held")


def counted_in(path):
    return sum(counted.sum().item() for _, counted in read_documents(path))


def test_a_gpu_runs_in_bf16_and_the_cpu_in_f32(device, documents):
    name, dtype = ("bf16", torch.bfloat16) if device == "cuda" else ("f32", torch.float32)
    for command in (
        f"{LIVE} --student teacher --steps 1 --out run",
        "cache --teacher teacher --tokens docs --out cache",
        "eval --model teacher --tokens docs",
        "generate --model teacher --tokens held --max-new-tokens 2 --out answers",
    ):
        said = run("fusel-distill", *command.split(), "--device", device, stderr=True)
        assert f", in {name}\n" in said
    assert load_file("run/model.safetensors")["model.norm.weight"].dtype == dtype
    state = load_file("run/checkpoint.safetensors")
    assert ("optimizer.model.norm.weight.master" in state) == (device == "cuda")


def test_the_rate_goes_by_the_students_width_and_start():
    save_chat_model("wide", "llama", hidden_size=256, num_hidden_layers=10)
    Path("few").write_bytes(Path("tokens").read_bytes()[:66])  # two rows of 16
    distill("prune --model wide --tokens few --layers 9 --out pruned")
    rates = {
        "wide": 0.035,
        "wide --layers 9 --batch 2": 0.035 + 0.24 / 16,
        "pruned --batch 2": 0.035 + 0.24 / 16,
        "wide --layers 1 --batch 128": 0.035 + 0.665 / 2,
        "wide --layers 1 --batch 600": 0.7,
        "wide/config.json": 0.35,
    }
    for out, (student, times_width) in enumerate(rates.items()):
        distill(f"train --tokens few --steps 1 --seq-len 16 --student {student} --out {out}")
        assert log(str(out), "lr") == pytest.approx([times_width / 256])


@pytest.mark.parametrize("held_out", ["--eval-tokens held", ""])
def test_a_run_that_ends_worse_says_so_and_its_best_is_the_start(documents, held_out):
    command = f"{LIVE} --student teacher {held_out} --steps 3 --lr 0.1 --out run"
    assert "worse than it began" in distill(command, stderr=True)
    if held_out:
        assert records("run")[0]["step"] == 0 and records("run")[0]["eval_kl"] < 1e-6
        best, start = (load_file(f"{name}/model.safetensors") for name in ("run/best", "teacher"))
        torch.testing.assert_close(best, start, rtol=0, atol=0)
    command = f"{LIVE} --student teacher --keep-layers 0,5 {held_out} --out good"
    assert "worse" not in distill(command, stderr=True)


def test_no_document_is_cut(documents):
    talk = chat(TEXT[:40], TEXT[:3000], "And what did I ask first?", TEXT[:40])
    write_lines("long.jsonl", [{"messages": talk}])
    prepare_here("--model teacher --data long.jsonl --out long")
    ((ids, counted),) = read_documents("long")
    assert len(ids) > 1000
    logits = load("teacher")(ids[None]).logits[0, :-1][counted[1:]]
    nll = torch.nn.functional.cross_entropy(logits, ids[counted]).item()
    assert json.loads(distill("eval --model teacher --tokens long"))["nll"] == pytest.approx(nll)

    distill("cache --teacher teacher --tokens long --out cache")
    for out, source in enumerate(["--cache cache --hard-weight 1", "--tokens long"]):
        distill(f"train {source} --student teacher --out {out}")
        assert log(str(out), "hard") == pytest.approx([nll], rel=1e-5)
    distill("train --tokens docs --eval-tokens long --student teacher --steps 1 --out run")
    assert records("run")[0]["eval_nll"] == pytest.approx(nll, rel=1e-5)


def test_an_import_is_not_cut_and_a_forced_cut_is_counted():
    entry = [{"logprob": -0.1, "token": "token_id:3"}]
    write_lines("lines", [{"input_ids": [3] * 900, "logprobs": [entry] * 300}])
    distill("import --input lines --vocab-size 12 --out cache")
    command = "train --cache cache --layers 1 --width 8"
    assert "in 1 rows of 899, 0.0% padding; 0 were cut" in distill(
        command, "--out", "whole", stderr=True
    )
    assert "1 were cut" in distill(command, "--seq-len", 768, "--out", "cut", stderr=True)
    assert sum(log("cut", "tokens")) == sum(log("whole", "tokens")) == 300
    assert "no prompt fits a row of 512" in refused(command, "--seq-len", 512, "--out", "none")


def test_on_policy_prompts_are_whole_or_left_out(documents):
    talks = [chat("Line 1", "ab"), chat(TEXT[:1500], "abcdef")]
    write_lines("two.jsonl", [{"messages": talk} for talk in talks])
    prepare_here("--model teacher --data two.jsonl --out two")
    command = "train --teacher teacher --student teacher --tokens two --on-policy 1"
    assert "; 0 prompts are left out" in distill(command, "--out", "a", stderr=True)
    assert "; 1 prompts are left out" in distill(
        command, "--seq-len", 99, "--out", "b", stderr=True
    )


def test_a_run_takes_one_pass_unless_told_otherwise(documents):
    command = f"{LIVE} --student teacher --layers 1"
    assert "1.00 passes" in distill(command, "--out", "one", stderr=True)
    assert sum(log("one", "tokens")) == counted_in("docs")
    assert "3.00 passes" in distill(command, "--epochs", 3, "--out", "three", stderr=True)
    assert sum(log("three", "tokens")) == 3 * counted_in("docs")


def test_a_step_has_its_tokens_in_as_many_batches_as_memory_needs():
    Path("many").write_bytes(Path("tokens").read_bytes() * 600)
    command = "train --tokens many --vocab-size 50 --layers 8 --width 256 --seq-len 64 --steps 1"

    def little_memory():
        resource.setrlimit(resource.RLIMIT_AS, (1_500_000_000,) * 2)

    said = distill(command, "--out", "small", stderr=True, preexec_fn=little_memory)
    assert int(re.search(r"256 rows, about 16384 tokens, with --batch (\d+)", said)[1]) < 64
    assert log("small", "tokens") == [16384]

    tiny = "train --tokens many --vocab-size 50 --layers 1 --width 8 --steps 2 --step-tokens 4096"
    distill(tiny, "--out", "whole")
    distill(tiny, "--batch", 3, "--out", "parts")
    assert log("parts", "tokens") == [4096] * 2
    assert log("parts", "loss") == pytest.approx(log("whole", "loss"), rel=1e-5)


@pytest.mark.parametrize("source", ["live", "cache"])
def test_the_best_model_goes_by_the_runs_own_objective(documents, source):
    """The teacher is random, so the labels' nll gets worse as the student learns from it."""
    distill("train --tokens docs --student teacher --lr 0.01 --epochs 3 --out fluent")
    flags = "--teacher teacher --tokens docs --eval-tokens held"
    if source == "cache":
        for name in ("docs", "held"):
            distill(f"cache --teacher teacher --tokens {name} --top-k 320 --out {name}.cache")
        flags = "--cache docs.cache --eval-cache held.cache"
    distill(f"train {flags} --student fluent --lr 0.01 --epochs 2 --out run")
    scored = [record for record in records("run") if "eval_kl" in record]
    by_kl, by_nll = (min(scored, key=lambda x, key=key: x[key]) for key in ("eval_kl", "eval_nll"))
    assert by_kl["step"] > by_nll["step"] and by_kl["eval_loss"] == pytest.approx(by_kl["eval_kl"])
    best = json.loads(distill("eval --model run/best --teacher teacher --tokens held"))
    for key in ("kl", "nll", "top1_agreement"):
        assert best[key] == pytest.approx(by_kl[f"eval_{key}"], rel=1e-3)


def test_a_cache_brings_its_temperature(documents):
    distill("cache --teacher teacher --tokens docs --temperature 2 --top-k 320 --out cache")
    distill("train --cache cache --student teacher --keep-layers 0,5 --out cached")
    distill(f"{LIVE} --student teacher --keep-layers 0,5 --temperature 2 --steps 1 --out live")
    assert log("cached", "loss")[0] == pytest.approx(log("live", "loss")[0], rel=1e-4)


def test_generate_runs_to_the_stop_token_and_says_if_it_did_not(documents):
    distill("generate --model teacher --tokens held --out answers")
    distill("generate --model teacher --tokens held --max-new-tokens 100 --out stumps")
    answers, stumps = (
        [json.loads(line) for line in Path(name).read_text().splitlines()]
        for name in ("answers", "stumps")
    )
    assert any(line["finished"] and len(line["completion"]) > 128 for line in answers)
    assert all(line["finished"] == (line["completion"][-1] == STOP) for line in answers + stumps)
    finished = sum(line["finished"] for line in stumps)
    assert 0 < finished < len(stumps)
    prepare_here("--model teacher --data stumps --out kept")
    assert len(read_documents("kept")) == finished


@pytest.mark.parametrize("flag", ["--keep-layers 0,1,2", "--keep-layers 0"])
def test_a_kept_layer_is_matched_with_the_one_that_it_copies(documents, flag):
    distill(f"{LIVE} --student teacher {flag} --hidden-weight 1 --steps 1 --out run")
    assert log("run", "hidden")[0] < 1e-6


@pytest.mark.parametrize("student", ["", "--student padded", "--student padded/config.json"])
def test_a_student_has_no_id_that_was_not_trained(student):
    save_gpt2("teacher", vocab_size=320 if not student else 304)
    save_gpt2("padded", vocab_size=320)
    flags = student or "--layers 1 --width 8 --vocab-size 304"
    distill(f"train --teacher teacher --tokens tokens {flags} --steps 1 --out run")
    assert load("run")(torch.tensor([[1, 2]])).logits.shape[-1] == 304


def test_a_teachers_padding_is_left_out_unasked_but_its_tokens_are_not():
    save_gpt2("teacher", vocab_size=320)
    save_gpt2("student", vocab_size=304)
    distill("train --teacher teacher --student student --tokens tokens --steps 1 --out run")
    assert read_json("run/config.json")["vocab_size"] == 304
    save_gpt2("narrow", vocab_size=290)
    command = "train --teacher teacher --student narrow --tokens tokens --out other"
    assert "no tokenizer shows that the rest is padding" in refused(command)


@pytest.mark.parametrize("flags", ["", "--vocab-size 304"])
def test_eval_counts_the_mass_that_a_model_gives_to_padding(flags):
    save_gpt2("teacher", vocab_size=304)
    save_gpt2("model", vocab_size=400)
    command = f"eval --model model --teacher teacher --tokens tokens --max-tokens 64 {flags}"
    ids = torch.tensor([[i * i % 47 for i in range(64)]])
    p, q = (load(name)(ids).logits[0, :-1].log_softmax(-1) for name in ("teacher", "model"))
    found = json.loads(distill(command))
    assert found["kl"] == pytest.approx((p.exp() * (p - q[:, :304])).sum(-1).mean().item(), 1e-4)
    assert found["nll"] == pytest.approx(torch.nn.functional.nll_loss(q, ids[0, 1:]).item(), 1e-5)


def test_export_takes_a_dtype():
    distill(f"{TRAIN} --steps 2 --out f32")
    distill("export --run f32 --dtype bf16 --out small")
    whole = load_file("f32/model.safetensors")
    rounded = {name: x.bfloat16() for name, x in whole.items()}
    torch.testing.assert_close(load_file("small/model.safetensors"), rounded, rtol=0, atol=0)
    assert read_json("small/config.json")["dtype"] == "bfloat16"

    distill(f"{TRAIN} --steps 2 --dtype bf16 --out bf16")
    distill("export --run bf16 --dtype f32 --out exact")
    state = load_file("bf16/checkpoint.safetensors")
    for name, x in load_file("exact/model.safetensors").items():
        assert x.equal(state[f"optimizer.{name}.master"])


def test_schedules_and_an_extended_run_that_is_the_longer_one():
    command = f"{TRAIN} --lr 0.01 --warmup 2 --schedule"
    distill(f"{command} wsd --steps 15 --out wsd")
    assert log("wsd", "lr") == pytest.approx([0.005] + [0.01] * 12 + [0.007, 0.004])
    distill(f"{command} constant --steps 9 --out whole")
    assert log("whole", "lr") == pytest.approx([0.005] + [0.01] * 8)
    distill(f"{command} constant --steps 5 --out extended")
    distill("train --resume --steps 9 --out extended")
    assert log("extended", "loss") == log("whole", "loss")
