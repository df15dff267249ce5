"""Sampling in fusel-distill generate, and what an on-policy run says of its answers."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from conftest import disk_with_room, distill, log, prepare_here, records, refused
from families import EVERY, load
from models import STOP, TEXT, chat, save_chat_model, write_lines
from safetensors.torch import save_file

GENERATE = "generate --model model --tokens docs --max-new-tokens 30 --overwrite --out out"


@pytest.fixture(autouse=True)
def questions(in_scratch_folder):
    torch.manual_seed(0)
    save_chat_model("model")
    talks = [chat(TEXT[i : i + 3 + i * i % 40]) for i in range(7)]
    write_lines("data.jsonl", [{"id": i, "messages": talk} for i, talk in enumerate(talks)])
    prepare_here("--model model --data data.jsonl --out docs")


def answers(flags=""):
    distill(f"{GENERATE} {flags}")
    return [json.loads(line) for line in Path("out").read_text().splitlines()]


def state_defaults(**fields):
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": STOP} | fields))


@pytest.mark.parametrize("family", EVERY)
def test_greedy_tokens_with_a_penalty_are_those_of_transformers(family):
    """Three run at once and stop unevenly, so most start beside others that are under way."""
    save_chat_model("model", family)
    offsets = torch.tensor([0, 30, 32, 70, 71, 99, 130, 135])
    documents = {"tokens": torch.randint(300, (135,)).int(), "offsets": offsets}
    documents["counted"] = torch.zeros(135, dtype=torch.bool)
    save_file(documents, "docs", {"format": "fusel-documents", "version": "1"})
    state_defaults(
        eos_token_id=[STOP, *range(10, 300, 15)], do_sample=False, repetition_penalty=5.0
    )
    model, found = load("model"), answers("--batch 3")
    assert len({len(line["completion"]) for line in found}) > 1
    for line in found:
        prompt = torch.tensor([line["prompt"]])
        theirs = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=30)
        assert line["prompt"] + line["completion"] == theirs[0].tolist()


def test_the_models_defaults_hold_unless_a_flag_is_given():
    plain, flags = answers(), "--temperature 0.6 --top-k 20 --top-p 0.95 --min-p 0.5"
    by_flags, warmer = answers(flags), answers(flags.replace("0.6", "2"))
    state_defaults(do_sample=True, temperature=0.6, top_k=20, top_p=0.95, min_p=0.5)
    assert answers() == by_flags != plain
    assert answers("--temperature 2") == warmer
    said = distill(GENERATE, "--top-p", 1, stderr=True)
    assert "generation_config.json: --min-p 0.5 --temperature 0.6 --top-k 20\n" in said
    state_defaults(top_k=-1, top_p=None)
    assert answers() == plain
    for bad in (0, "high", [], [0.5, 0.6]):
        state_defaults(top_p=bad)
        assert "generation_config.json" in refused(GENERATE)


def test_several_answers_keep_their_record_and_go_on_after_a_full_disk():
    one, three = answers(), answers("--num-answers 3")
    assert [line["id"] for line in three] == [i // 3 for i in range(21)]
    assert [x["completion"] for x in three[::3]] == [x["completion"] for x in one]
    whole, command = Path("out").read_text(), "generate --model model --tokens docs --out again"
    room = disk_with_room(len(whole) // 2)
    distill(command, "--max-new-tokens", 30, "--num-answers", 3, status=1, preexec_fn=room)
    assert "another --top-k" in refused(command, "--top-k", 2)
    state_defaults(top_k=2)  # What has begun keeps its settings.
    distill(command)
    assert Path("again").read_text() == whole


def test_an_on_policy_run_describes_its_answers_and_is_evaluated_on_prompts():
    save_chat_model("teacher", "llama")
    state_defaults(eos_token_id=[STOP, *range(10, 300, 15)])
    greedy = answers("--temperature 0")
    train = "train --teacher teacher --student model --tokens docs --on-policy 1 --lr 0.01"
    train += " --max-new-tokens 30 --seq-len 1000 --divergence reverse_kl --eval-tokens docs"
    distill(f"{train} --sample-temperature 0 --steps 1 --out greedy")
    start, step = records("greedy")
    length = sum(len(line["completion"]) for line in greedy) / 7
    stopped = sum(line["finished"] for line in greedy) / 7
    assert (step["answer_length"], step["stopped"]) == pytest.approx((length, stopped))
    assert (start["eval_answer_length"], start["eval_stopped"]) == pytest.approx((length, stopped))
    assert start["eval_loss"] == pytest.approx(step["loss"], rel=1e-5)

    distill(f"{train} --steps 20 --out plain")
    assert records("plain")[-1]["eval_loss"] < 0.8 * records("plain")[0]["eval_loss"]
    hf.GenerationConfig(
        eos_token_id=[STOP, *range(10, 300, 15)], do_sample=True, top_k=1
    ).save_pretrained("model")
    distill(f"{train} --steps 20 --out stated")
    assert log("stated", "loss") == log("plain", "loss")
