"""However a student is made, `transformers` gives it the ids that it learnt from, and it stops."""

import json
import os
import shutil
import sys
from pathlib import Path

import prepared
import pytest
import torch
import transformers as hf
from conftest import distill, prepare_here, read_json, refused, run
from families import CONFIGS, load
from models import CHATML, STOP, chat, edit_json, save_chat_model, write_lines
from safetensors.torch import load_file
from tokenizers import Regex, Tokenizer, pre_tokenizers

TALKS = [chat(f"Line {year}?", "Of the 37th page.") for year in (1937, 2024, 3774, 7437)]
LEARN = "--steps 150 --lr 0.01"
PROBE = """
import json, sys, torch, transformers as hf
talk, found = json.loads(sys.argv[1]), {}
for folder in sys.argv[2:]:
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    options = {"return_dict": True, "return_tensors": "pt"}
    ids = tokenizer.apply_chat_template(talk, **options).input_ids[0].tolist()
    prompt = tokenizer.apply_chat_template(talk[:1], add_generation_prompt=True, **options)
    found[folder] = ids, model.generate(**prompt, max_new_tokens=40)[0].tolist()
print(json.dumps(found))
"""


def split_digits(folder):
    """As SmolLM2's and Phi-4's, it names a class that would split numbers otherwise."""
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    digits = pre_tokenizers.Split(Regex(r"\d"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, tokenizer.pre_tokenizer])
    tokenizer.save(f"{folder}/tokenizer.json")
    edit_json(
        f"{folder}/tokenizer_config.json", lambda x: x.update(tokenizer_class="GPT2Tokenizer")
    )


@pytest.fixture
def teacher(in_scratch_folder):
    """It knows its answer. The base model has another template, and stops at another token."""
    torch.manual_seed(0)
    save_chat_model("random", "phi3")
    split_digits("random")
    write_lines("data.jsonl", [{"messages": talk} for talk in TALKS])
    prepare_here("--model random --data data.jsonl --out docs")
    distill(f"train --student random --tokens docs {LEARN} --out trained")
    shutil.copytree("random", "teacher")
    shutil.copy("trained/model.safetensors", "teacher")
    save_chat_model("base", "llama", eos_token_id=0)
    Path("base/chat_template.jinja").write_text("You are helpful." + CHATML)
    edit_json("base/tokenizer_config.json", lambda x: x.update(eos_token="<|endoftext|>"))


def write_import():
    """As axolotl has the teacher's entries, for the answer alone."""
    model, lines = load("teacher"), []
    for document in prepared.read():
        first, end = len(document.prompt), len(document.prompt) + sum(document.counted)
        ids = document.ids[:end]
        top = model(torch.tensor([ids])).logits[0, first - 1 : -1].log_softmax(-1).topk(4)
        rows = {"logprobs": top.values.tolist(), "target_token_ids": top.indices.tolist()}
        lines.append({"input_ids": ids, **rows})
    write_lines("lines.jsonl", lines)


def assert_read_and_stop_as_trained(folders):
    document = prepared.read()[1]
    answered = document.ids[: len(document.prompt) + sum(document.counted)]
    assert answered[-1] == STOP
    for path in ["", *os.environ.get("FUSEL_TRANSFORMERS4", "").split()]:
        environment = os.environ | {"PYTHONPATH": path}
        found = run(sys.executable, "-c", PROBE, json.dumps(TALKS[1]), *folders, env=environment)
        assert json.loads(found) == dict.fromkeys(folders, [document.ids, answered])


def test_every_way_to_make_a_student(teacher):
    distill("cache --teacher teacher --tokens docs --out cache")
    write_import()
    distill("import --input lines.jsonl --vocab-size 320 --tokenizer teacher --out imported")
    sizes = CONFIGS["qwen2"].to_dict() | {"vocab_size": 320}
    Path("qwen2.json").write_text(json.dumps(sizes))
    students = {
        "new": "--layers 1 --width 32",
        "qwen2": "--student qwen2.json",
        "cut": "--student teacher --layers 1",
        "pretrained": "--student base",
    }
    sources = {
        "live": "--teacher teacher --tokens docs",
        "cached": "--cache cache",
        "imported": "--cache imported",
        "labels": "--tokens docs",
    }
    folders = [f"{student}-{source}" for student in students for source in sources]
    for folder in folders:
        student, source = folder.split("-")
        distill(f"train {students[student]} {sources[source]} {LEARN} --out {folder}")
    distill("export --run qwen2-live --out exported")
    assert_read_and_stop_as_trained([*folders, "exported", "pretrained-live"])
    positions = CONFIGS["phi3"].max_position_embeddings
    for folder in ("new-live", "new-cached", "new-imported"):
        assert read_json(f"{folder}/config.json")["max_position_embeddings"] == positions


def test_a_student_of_a_cache_from_python(teacher):
    import fusel.hf
    import fusel.torch

    model = load("teacher")
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained("teacher")
    with torch.no_grad(), fusel.hf.CacheWriter("cache", model, tokenizer) as writer:
        for document in prepared.read():
            ids = torch.tensor(document.ids)
            writer.add(ids, fusel.torch.top_k(model(ids[None]).logits[0], 4))
    distill(f"train --cache cache --student base {LEARN} --out student")
    assert_read_and_stop_as_trained(["student"])


def test_data_without_a_tokenizer_still_show_where_a_turn_ends(teacher):
    write_import()
    distill("import --input lines.jsonl --vocab-size 320 --out imported")
    distill("train --cache imported --student base --steps 1 --out student")
    assert load("student").generation_config.eos_token_id == [0, STOP]


def test_a_qwen2_student_that_cannot_be_saved_for_its_tokenizer_is_refused_at_once(teacher):
    config = CONFIGS["qwen2 with a window"].to_dict() | {"vocab_size": 320}
    Path("config.json").write_text(json.dumps(config))
    assert "Qwen's tokenizer" in refused("train --tokens docs --student config.json --out run")


def test_a_qwen2_student_with_qwens_tokenizer_stays_one():
    save_chat_model("qwen", "qwen2")
    hf.AutoTokenizer.from_pretrained("qwen").save_pretrained("qwen")
    write_lines("data.jsonl", [{"messages": TALKS[0]}])
    prepare_here("--model qwen --data data.jsonl --out docs")
    distill("train --tokens docs --student qwen --out run")
    assert read_json("run/config.json")["model_type"] == "qwen2"
    found = hf.AutoTokenizer.from_pretrained("run").apply_chat_template(TALKS[0])
    assert found["input_ids"] == prepared.read()[0].ids


def test_generate_answers_the_last_question_and_keeps_the_ids(teacher):
    talk = [*TALKS[0], TALKS[1][0]]
    write_lines("asked.jsonl", [{"id": "a\n1", "messages": talk}, {"id": 7, "messages": TALKS[2]}])
    prepare_here("--model teacher --data asked.jsonl --out asked")
    distill("generate --model teacher --tokens asked --temperature 0 --out answers")
    lines = [json.loads(line) for line in Path("answers").read_text().splitlines()]
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained("teacher")
    for line, id, asked in zip(lines, ("a\n1", 7), (talk, TALKS[2][:1]), strict=True):
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        assert (line["id"], line["prompt"], line["finished"]) == (id, prompt, True)
    prepare_here("--model teacher --data answers --out again")
    assert [document.id for document in prepared.read("again")] == ["a\n1", 7]


def test_generate_lists_the_prompts_that_are_too_long():
    save_chat_model("model", max_position_embeddings=64)
    write_lines("data.jsonl", [{"messages": chat("Line" * n)} for n in (1, 99, 2, 99)])
    prepare_here("--model model --data data.jsonl --out docs")
    command = "generate --model model --tokens docs --out answers"
    said = refused(command)
    assert "2 prompts are longer than the model's 64 positions, in documents 2, 4" in said
    assert "2 completions" in distill(command, "--skip-bad")


def test_each_window_of_a_stream_starts_with_one_bos():
    save_chat_model("model")
    Path("text").write_text("Line 37 of the page. " * 9)
    prepare_here("--model model --text text --out ids")
    stream = torch.frombuffer(bytearray(Path("ids").read_bytes()[1024:]), dtype=torch.int16).long()
    windows = [torch.cat([torch.tensor([0]), part]) for part in stream.split(15)]
    model = load("model")
    logits = torch.cat([model(ids[None]).logits[0, :-1] for ids in windows])
    nll = torch.nn.functional.cross_entropy(logits, stream).item()
    found = json.loads(distill("eval --model model --tokens ids --seq-len 16"))
    assert (found["tokens"], found["nll"]) == (len(stream), pytest.approx(nll, rel=1e-5))

    one_step = f"--student model --batch {len(windows)} --steps 1"
    distill(f"train --tokens ids --seq-len 15 {one_step} --out run")
    assert read_json("run/log.jsonl")["loss"] == pytest.approx(nll, rel=1e-5)
    distill("cache --teacher model --tokens ids --seq-len 16 --out cache")
    assert load_file("cache/shard-00000.safetensors")["tokens"].long().equal(torch.cat(windows))
