"""From conversations to a student: packing, generation, kept layers and on-policy steps."""

import fcntl
import json
import random
import shutil
import signal
from pathlib import Path

import prepared
import pytest
import torch
import transformers as hf
from conftest import (
    disk_with_room,
    distill,
    lines,
    log,
    prepare_here,
    read_json,
    refused,
    start,
    wait_until,
    weights,
)
from families import LLAMA, load
from models import CHATML, STOP, TEXT, chat, read_documents, save_chat_model, write_lines
from safetensors.torch import load_file

LIVE = "train --teacher teacher --tokens docs --seq-len 128 --batch 2"


@pytest.fixture(autouse=True)
def conversations(in_scratch_folder):
    torch.manual_seed(0)
    save_chat_model("teacher")
    draw = random.Random(0)
    talks = [
        chat(*(TEXT[i : i + draw.randrange(1, 25)] for i in draw.sample(range(999), turns)))
        for turns in [2, 4, 2, 1, 3] * 4
    ]
    write_lines("data.jsonl", [{"messages": talk} for talk in talks])
    prepare_here("--model teacher --data data.jsonl --out docs --held-out held")


def log_probs(folder):
    """Of the counted tokens, with each document alone."""
    model = load(folder)
    found = [
        model(ids[None]).logits[0, :-1][counted[1:]] for ids, counted in read_documents("docs")
    ]
    return torch.cat(found).log_softmax(-1)


def test_packed_documents_score_as_each_does_alone():
    save_chat_model("student", "gemma3")
    q, p = log_probs("student"), log_probs("teacher")
    labels = torch.cat([ids[counted] for ids, counted in read_documents("docs")])
    nll, kl = torch.nn.functional.nll_loss(q, labels), (p.exp() * (p - q)).sum(-1).mean()
    command = "eval --model student --teacher teacher --tokens docs --seq-len 200 --batch 2"
    assert json.loads(distill(command)) == pytest.approx(
        {
            "nll": nll.item(),
            "perplexity": nll.exp().item(),
            "tokens": len(labels),
            "kl": kl.item(),
            "top1_agreement": (p.argmax(-1) == q.argmax(-1)).double().mean().item(),
        },
        rel=1e-4,
    )
    said = distill(command, stderr=True)
    assert "18 documents" in said and "0 were cut" in said and "3 had nothing to count" in said

    # One batch of all the rows gives the same KL, from the teacher and from its whole top k.
    rows = int(said.split(" rows")[0].split()[-1])
    distill("cache --teacher teacher --tokens docs --seq-len 200 --batch 2 --top-k 320 --out cache")
    for out, source in {
        "live": "--teacher teacher --tokens docs",
        "cached": "--cache cache",
    }.items():
        distill(
            f"train {source} --student student --seq-len 200 --batch {rows} --steps 1 --out {out}"
        )
        assert log(out, "tokens") == [len(labels)]
        assert log(out, "loss") == pytest.approx([kl.item()], rel=1e-4)


def test_a_cache_of_documents_goes_on_with_another_batch():
    write_lines("long.jsonl", [{"messages": chat("a", TEXT[: 9 * i])} for i in range(1, 20)])
    prepare_here("--model teacher --data long.jsonl --out long")
    command = "cache --teacher teacher --tokens long --seq-len 30 --shard-rows 100 --out"
    assert " 0 were cut" not in distill(command, "cache", "--batch", 3, stderr=True)
    shards = sorted(Path("cache").iterdir())
    whole = [load_file(shard) for shard in shards]
    taught = sum((shard["ids"][:, 0] >= 0).sum() for shard in whole)
    assert taught == sum(counted.sum() for _, counted in read_documents("long"))
    for shard in shards[2:]:
        shard.unlink()
    distill(command, "cache", "--batch", 5)
    torch.testing.assert_close([load_file(shard) for shard in shards], whole)


@pytest.mark.parametrize(
    "family", ["gpt2", "qwen3", "mistral", "smollm3", "olmo2", "granite", "gemma3"]
)
def test_greedy_generation_gives_the_tokens_of_transformers(family, capsys):
    save_chat_model("model", family)
    model, found = load("model"), []
    for stop_ids in ([STOP], None):
        # The second time, a token that does come is a stop token.
        stop_ids = stop_ids or [STOP, found[0]["completion"][2]]
        hf.GenerationConfig(eos_token_id=stop_ids).save_pretrained("model")
        greedy = "--max-new-tokens 9 --temperature 0 --overwrite"
        distill(f"generate --model model --tokens docs {greedy} --out out")
        found = [json.loads(line) for line in Path("out").read_text().splitlines()]
    assert len(found[0]["completion"]) <= 3
    for document, line in list(zip(prepared.read(), found, strict=True))[:5]:
        prompt = torch.tensor(document.prompt)
        theirs = model.generate(
            prompt[None],
            attention_mask=torch.ones_like(prompt[None]),
            max_new_tokens=9,
            eos_token_id=stop_ids,
        )
        assert line["prompt"] == prompt.tolist()
        assert line["completion"] == theirs[0, len(prompt) :].tolist()
    prepare_here("--model model --data out --show 1")
    assert "<|im_start|>assistant\n⟦" in capsys.readouterr().out


def test_generate_replaces_only_its_own_result():
    command = "generate --model teacher --tokens docs --max-new-tokens 5 --out"
    distill(command, "a", "--batch", 1)
    distill(command, "b", "--batch", 7)
    assert Path("a").read_text() == Path("b").read_text()
    distill(command, "b", "--seed", 1, "--overwrite")
    assert Path("a").read_text() != Path("b").read_text()
    Path("b").write_text(Path("a").read_text() + '{"text": "mine"}\n')
    for name in ("b", "data.jsonl", "docs", "teacher/config.json"):
        assert "did not write" in refused(command, name, "--overwrite")
    Path("c.unfinished").write_text("mine")
    assert "c.unfinished: fusel-distill did not write" in refused(command, "c")


GENERATE = "generate --model teacher --tokens docs --max-new-tokens 5 --batch 3"


def generate_until_the_disk_is_full(room):
    assert "too large" in distill(
        GENERATE, "--out", "out", status=1, preexec_fn=disk_with_room(room)
    )


@pytest.mark.parametrize("hole", [False, True])
def test_generate_goes_on_from_the_last_whole_line(hole):
    summary = distill(GENERATE, "--out", "whole")
    generate_until_the_disk_is_full(Path("whole").stat().st_size // 2)
    assert not Path("out").exists()
    *whole_lines, cut = Path("out.unfinished").read_text().splitlines(keepends=True)
    assert len(whole_lines) > 4 and not cut.endswith("\n")
    if hole:
        whole_lines[3] = "\0" * 9 + whole_lines[3][9:]
        Path("out.unfinished").write_text("".join(whole_lines))
    shutil.copy("out.unfinished", "again.unfinished")
    said = distill(GENERATE, "--out", "out", stderr=True)
    assert f"has {2 if hole else len(whole_lines) - 1} of the 18 completions" in said
    assert Path("out").read_text() == Path("whole").read_text()
    assert not Path("out.unfinished").exists()
    other_batch = GENERATE.replace("--batch 3", "--batch 5")
    assert distill(other_batch, "--out", "again") == summary.replace("whole", "again")


def test_generate_goes_on_only_as_it_began():
    generate_until_the_disk_is_full(30)
    assert not Path("out.unfinished").exists()
    generate_until_the_disk_is_full(2000)
    save_chat_model("other")
    command = f"{GENERATE} --out out"
    for flag in ("--seed 1", "--top-p 0.5", "--temperature 2", "--dtype bf16", "--vocab-size 9"):
        assert f"another {flag.split()[0]}" in refused(f"{command} {flag}")
    assert "another --model" in refused(command.replace("teacher", "other"))
    assert "another --tokens" in refused(command.replace("docs", "held"))
    assert "another --max-new-tokens: 5" in refused(command.replace("tokens 5", "tokens 6"))
    with open("out.unfinished") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run is writing" in refused(command)
    hf.GenerationConfig(eos_token_id=[STOP, 7]).save_pretrained("teacher")
    assert "stop tokens" in refused(command)


@pytest.mark.parametrize(
    ("family", "flag", "kept"),
    [
        ("gemma3", "--keep-layers 1,10,2", [1, 10, 2]),
        ("smollm3", "--keep-layers 0,3,6,9", [0, 3, 6, 9]),
        ("gpt2", "--keep-layers 0,10", [0, 10]),
    ],
)
def test_a_student_starts_from_the_layers_that_are_kept(family, flag, kept):
    lists = {} if family == "gpt2" else {"layer_types": None, "sliding_window_pattern": 2}
    lists |= {"no_rope_layers": None} if family == "smollm3" else {}
    save_chat_model("big", family, num_hidden_layers=11, **lists)
    distill(f"{LIVE} --student big {flag} --steps 1 --lr 1e-20 --out small")
    big, small = load("big"), load("small")
    name = "h" if family == "gpt2" else "layers"
    for own, old in zip(getattr(small.base_model, name), kept, strict=True):
        torch.testing.assert_close(
            own.state_dict(), getattr(big.base_model, name)[old].state_dict()
        )
    for key in lists.keys() & {"layer_types", "no_rope_layers"}:
        assert getattr(small.config, key) == [getattr(big.config, key)[old] for old in kept]
    assert "layers 0 to 10" in refused(f"{LIVE} --student big --keep-layers 11 --out other")
    assert "has 11" in refused(f"{LIVE} --student big --layers 12 --out other")


@pytest.mark.parametrize("more", ["", "--recompute --dtype bf16 --accumulate 2"])
def test_frozen_parameters_stay(more):
    save_chat_model("student", "llama unusual")
    command = f"{LIVE} --student student --steps 2 --lr 0.1 {more} --out run"
    distill(command, "--freeze", "embed_tokens", "--freeze", "layers.0", "--freeze", "[ku]*_proj")
    before, after = (load_file(f"{name}/model.safetensors") for name in ("student", "run"))
    for name, x in after.items():
        frozen = any(part in name for part in ("embed_tokens", "layers.0.", "k_proj", "up_proj"))
        assert x.equal(before[name].to(x.dtype)) == frozen, name
    assert "another --freeze" in refused(command, "--resume", "--freeze", "norm")
    distill(command + "3")
    assert "without --freeze" in refused(command + "3", "--resume", "--freeze", "norm")
    assert "matches no parameter" in refused(command + "2", "--freeze", "embed")
    assert "no parameter to train" in refused(command + "2", "--freeze", "*")


def test_a_base_model_learns_to_chat_and_stop_as_its_teacher():
    save_chat_model("base", "llama", eos_token_id=0)
    Path("base/chat_template.jinja").unlink()
    distill("cache --teacher teacher --tokens docs --seq-len 128 --out cache")
    for out, source in {"live": LIVE, "cached": "train --cache cache"}.items():
        distill(f"{source} --student base --steps 1 --out {out}")
        assert load(out).generation_config.eos_token_id == [0, STOP]
        assert hf.AutoTokenizer.from_pretrained(out).chat_template == CHATML


def test_the_best_model_is_kept_beside_the_last():
    command = "train --tokens held --eval-tokens docs --student teacher --seq-len 128 --batch 1"
    overfit = f"{command} --steps 40 --lr 0.05 --eval-every 4 --out run"
    distill(overfit)
    records = map(json.loads, Path("run/log.jsonl").read_text().splitlines())
    scores = [record["eval_nll"] for record in records if "eval_nll" in record]
    assert min(scores) < scores[-1] - 0.1
    best = json.loads(distill("eval --model run/best --tokens docs --seq-len 128"))
    assert best["nll"] == pytest.approx(min(scores), rel=1e-5)
    assert hf.AutoTokenizer.from_pretrained("run/best").chat_template

    assert "also an input" in refused(f"{LIVE} --student run/best --out run --overwrite")
    distill(f"{command} --steps 1 --out run --overwrite")
    assert weights("run/best") == weights("run")
    distill(f"{LIVE} --student teacher --steps 1 --out run --overwrite")
    assert not Path("run/best/model.safetensors").exists()


def test_an_on_policy_step_scores_the_students_own_turn():
    save_chat_model("student", "llama")
    write_lines("data.jsonl", [{"messages": chat("Line 1")}, {"messages": chat("Page")}])
    prepare_here("--model teacher --data data.jsonl --out docs --overwrite")
    policy = "--on-policy 1 --max-new-tokens 9 --sample-temperature 0 --hard-weight 1"
    distill(f"{LIVE} --student student {policy} --steps 1 --out run")
    assert "no document has a token" in refused(f"{LIVE} --student student --out other")

    distill("generate --model student --tokens docs --max-new-tokens 9 --temperature 0 --out out")
    drawn = map(json.loads, Path("out").read_text().splitlines())
    write_lines("drawn", [line | {"finished": True} for line in drawn])  # The step scores them all.
    prepare_here("--model teacher --data drawn --out docs --overwrite")
    q, p = log_probs("student"), log_probs("teacher")
    assert log("run", "loss") == pytest.approx(
        [(p.exp() * (p - q)).sum(-1).mean().item()], rel=1e-4
    )


def test_an_on_policy_run_resumes_to_the_same_weights():
    """Its student is narrower than the teacher, so it also learns a projection."""
    narrow = {"model_type": "llama", "vocab_size": 320, "hidden_size": 16}
    Path("config.json").write_text(json.dumps(LLAMA | narrow))
    common = f"{LIVE} --student config.json --steps 100 --eval-tokens held --eval-every 7"
    common += " --hidden-weight 1"
    command = f"{common} --accumulate 2 --on-policy 0.29 --max-new-tokens 6 --top-p 0.9 --out"
    distill(command, "whole")
    assert sum(log("whole", "on_policy")) == 29
    assert log("whole", "hidden")[-1] < 0.9 * log("whole", "hidden")[0]
    process = start(f"{command} parts")
    wait_until(process, lambda: lines("parts") >= 10)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert "another --max-new-tokens" in refused(
        f"{common} --max-new-tokens 5 --out parts --resume"
    )
    distill(command, "parts", "--resume")
    assert weights("parts") == weights("whole") and weights("parts/best") == weights("whole/best")
    assert read_json("parts/generation_config.json")["eos_token_id"] == STOP


def test_what_cannot_be_done_is_refused(token_file):
    assert "leaves no room" in refused(f"{LIVE} --on-policy 0.5 --max-new-tokens 128 --out run")
    assert "one stream" in refused(
        "train --teacher teacher --tokens tokens --on-policy 1 --out run"
    )
    assert "one stream" in refused("generate --model teacher --tokens tokens --out out")
    save_chat_model("short", max_position_embeddings=64)
    assert "teacher has 64" in refused(
        "train --teacher short --tokens docs --seq-len 128 --out run"
    )
    Path("teacher/config.json").write_text('{"model_type": "llama", "num_hidden_layers": 1000}')
    assert "with a teacher of 2.03e+11 needs at least" in refused(f"{LIVE} --out run")
    Path("teacher/config.json").write_text('{"model_type": "mixtral"}')
    message = refused(f"{LIVE} --out run")
    assert "model_type" in message and "teach through a cache" in message


def test_the_hidden_term_matches_layers_at_the_same_depth():
    save_chat_model("teacher", "llama", num_hidden_layers=5)
    save_chat_model("student", "llama")
    one_row = "--teacher teacher --tokens held --student student --batch 1 --steps 1"
    distill(f"train {one_row} --hidden-weight 3 --out run")
    teacher, student = load("teacher"), load("student")
    teacher.model.norm = student.model.norm = torch.nn.Identity()
    gaps = []
    for ids, counted in read_documents("held"):
        own, theirs = (
            m(ids[None], output_hidden_states=True).hidden_states for m in (student, teacher)
        )
        for a, b in ((own[1], theirs[3]), (own[2], theirs[5])):
            gaps.append(1 - torch.cosine_similarity(a, b, -1)[0, :-1][counted[1:]])
    hidden = torch.cat(gaps).mean().item()
    assert log("run", "hidden") == pytest.approx([hidden], rel=1e-4)
    assert log("run", "loss") == pytest.approx([log("run", "soft")[0] + 3 * hidden], rel=1e-4)
