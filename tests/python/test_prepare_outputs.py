"""What fusel-prepare's files carry, what it replaces, and what a kill leaves."""

import json
import os
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import transformers as hf
from conftest import ROOT, STORED, distill, prepare, prepare_here, refused, snapshot, wait_until
from models import CHATML, END, TEXT, chat, edit_json, save_chat_tokenizer, save_gpt2, write_lines
from prepared import DATA, documents, metadata, notes, read, unpack_tokenizer
from safetensors.numpy import load_file
from tokenizers import Tokenizer, pre_tokenizers

TALK = chat("Line 10 of 2024?", "The café's 100th page.")
COMMAND = [sys.executable, ROOT / "tools/distill/prepare.py"]


def save_model_that_splits_digits():
    """As with SmolLM2, the class that its config names would not."""
    save_gpt2("m")
    backend = Tokenizer.from_file("m/tokenizer.json")
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.save("m/tokenizer.json")
    Path("m/chat_template.jinja").write_text(CHATML)
    return backend


def test_text_and_data_use_the_models_own_tokenizer_json():
    expected = save_model_that_splits_digits().encode(TEXT).ids
    assert hf.AutoTokenizer.from_pretrained("m").encode(TEXT) != expected
    Path("text").write_text(TEXT)
    prepare_here("--model m --text text --out ids")
    assert Path("ids").read_bytes()[1024:] == struct.pack(f"<{len(expected)}H", *expected)
    assert documents({"text": TEXT})[0].ids == [*expected, 0]
    # A base model's end token is not the one that ends the template's turns.
    assert json.loads(metadata()["stop_ids"]) == [301, 0]


def test_a_model_without_tokenizer_json():
    save_gpt2("m")
    expected = documents({"text": TEXT})
    Path("m/tokenizer.json").unlink()
    assert documents({"text": TEXT}) == expected
    Path("m/vocab.json").unlink()
    with pytest.raises(SystemExit, match="this model has none"):
        documents({"text": TEXT})


def test_the_template_may_be_with_the_processor():
    tokenizer = save_chat_tokenizer("m")
    Path("m/chat_template.jinja").unlink()
    Path("m/chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    assert documents({"messages": TALK})[0].ids == tokenizer.apply_chat_template(TALK)["input_ids"]


def test_a_mistral_folder_is_read_by_its_tokenizer_json(monkeypatch):
    tokenizer = save_chat_tokenizer("m")
    hf.MistralConfig().save_pretrained("m")
    Path("m/tekken.json").write_text("{}")
    # Where mistral-common is installed, this would give a tokenizer with no offsets or template.
    monkeypatch.setattr(hf.AutoTokenizer, "from_pretrained", None)
    assert documents({"messages": TALK})[0].ids == tokenizer.apply_chat_template(TALK)["input_ids"]


def test_a_bos_that_only_the_config_asks_for():
    save_gpt2("m")
    edit_json("m/tokenizer_config.json", lambda x: x.update(add_bos_token=True, bos_token=END))
    (document,) = documents({"text": "Line"})
    assert document.ids[0] == 0 and metadata()["bos_id"] == "0"
    unpack_tokenizer("docs", "student")
    assert hf.AutoTokenizer.from_pretrained("student").encode("Line") == document.ids[:-1]


# In a folder of the type qwen2, transformers 5 ignores the class that a tokenizer names.
FAMILIES = "llama gpt2 phi3 olmo2 granite gemma3_text qwen3 mistral smollm3"
CHECK = """
import json, sys, transformers as hf
talk = json.loads(sys.argv[1])
for folder in sys.argv[2:]:
    found = hf.AutoTokenizer.from_pretrained(folder)
    ids = found.apply_chat_template(talk, return_dict=True)
    plain = found.encode(talk[0]["content"])
    print(json.dumps([list(ids), ids["input_ids"], plain, found.eos_token_id]))
"""


@pytest.mark.parametrize("version", [4, 5])
def test_the_carried_files_alone_give_the_same_ids(version):
    path = os.environ.get("FUSEL_TRANSFORMERS4") if version == 4 else ""
    if path is None:
        pytest.skip("needs transformers 4")
    folders, expected = [], []

    def add(flags=""):
        talk, prompt = documents({"messages": TALK}, {"prompt": TALK[0]["content"]}, flags=flags)
        eos = documents({"text": "a"})[0].ids[-1]
        documents({"messages": TALK}, flags=flags)
        for family in FAMILIES.split():
            folders.append(f"student{len(folders)}")
            unpack_tokenizer("docs", folders[-1])
            Path(folders[-1], "config.json").write_text(json.dumps({"model_type": family}))
            expected.append([["input_ids", "attention_mask"], talk.ids, prompt.ids, eos])

    save_model_that_splits_digits()
    add()
    # This one starts a text with a BOS and a space, and its template uses a token of its own.
    tokenizer = save_chat_tokenizer("m")
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(True)
    tokenizer.save_pretrained("m")
    edit_json(
        "m/tokenizer_config.json", lambda x: x.update(extra_special_tokens={"boi_token": "[INST]"})
    )
    Path("own.jinja").write_text("{{ bos_token + boi_token }}" + CHATML)
    add("--chat-template own.jinja")
    command = [sys.executable, "-c", CHECK, json.dumps(TALK), *folders]
    said = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path})
    assert list(map(json.loads, said.splitlines())) == expected


def test_additional_templates_are_used_and_carried():
    tokenizer = save_chat_tokenizer("m", {"default": CHATML, "tool_use": "{{ tools }}" + CHATML})
    tools = [{"name": "f"}]
    (document,) = documents({"messages": TALK, "tools": tools})
    assert document.ids == tokenizer.apply_chat_template(TALK, tools=tools)["input_ids"]
    unpack_tokenizer("docs", "student")
    assert hf.AutoTokenizer.from_pretrained("student").chat_template == tokenizer.chat_template


def test_the_bytes_are_the_same_on_every_run_and_any_number_of_cores():
    save_chat_tokenizer("m")
    write_lines("data.jsonl", [{"question": TEXT[i : i + 30], "answer": i} for i in range(1500)])
    prepare_here("--model m --data data.jsonl --out here")
    one = {min(os.sched_getaffinity(0))}
    prepare(
        "--model m --data data.jsonl --out there", preexec_fn=lambda: os.sched_setaffinity(0, one)
    )
    assert Path("here").read_bytes() == Path("there").read_bytes()
    assert (
        Path("here").read_bytes()[8:].startswith(b'{"__metadata__": {"format": "fusel-documents"')
    )


def test_the_stored_files_are_what_is_written_today():
    stored = STORED / "prepared"
    unpack_tokenizer(stored / "documents-v2.safetensors", "m")
    prepare_here(f"--model m --data {stored}/records.jsonl --out docs")
    assert read() == read(stored / "documents-v2.safetensors")
    assert load_file("docs").keys() == load_file(stored / "documents-v2.safetensors").keys()
    Path("text").write_text("a b c b a")
    prepare_here("--model m --text text --out ids")
    assert Path("ids").read_bytes()[1024:] == (stored / "tokens-v2.bin").read_bytes()[1024:]
    assert notes("ids") | {"recipe": ""} == notes(stored / "tokens-v2.bin") | {"recipe": ""}


@pytest.mark.parametrize("flag", ["--text", "--data"])
def test_nothing_finished_or_foreign_is_replaced(flag, capsys):
    save_chat_tokenizer("m")
    Path("input").write_text("text\n" + TEXT.replace(",", ""))
    command = f"--model m {flag} input --out out --held-out held"
    prepare_here(command)
    made = snapshot()

    def is_refused(command, cause="pass --overwrite"):
        before = snapshot()
        with pytest.raises(SystemExit, match=cause):
            prepare_here(command)
        assert snapshot() == before

    # The same content under another name is the same input.
    Path("input").rename("moved")
    inode = Path("out").stat().st_ino
    prepare_here(command.replace("input", "moved"))
    assert Path("out").stat().st_ino == inode and "is kept" in capsys.readouterr().out
    Path("moved").rename("input")
    Path("held").unlink()
    prepare_here(command)
    assert snapshot() == made

    is_refused(f"--model m {flag} input --out out")
    is_refused(f"--model m {flag} input --out held --held-out out")
    is_refused(f"{command} --encoding latin-1")
    if flag == "--data":
        is_refused(f"{command} --weight 2")
        is_refused(f"{command} --count-all")
    save_chat_tokenizer("other", CHATML + " ")
    is_refused(command.replace("--model m", "--model other"))
    llm_c = struct.pack("<3i", 20240520, 1, 1).ljust(1026, b"\0")
    old = (STORED / "documents/documents-v1.safetensors").read_bytes()
    for content in (llm_c, old, made[Path("out")][:-2]):
        Path("out").write_bytes(content)
        is_refused(command)
        prepare_here(f"{command} --overwrite")
        assert snapshot().items() >= made.items()
    Path("input").write_text("text\na\nb\n")
    is_refused(command)
    Path("out").write_text("My notes")
    is_refused(f"{command} --overwrite", "no token file")


def test_a_damaged_file_is_refused():
    save_chat_tokenizer("m")
    documents({"messages": TALK})
    train = "train --tokens docs --vocab-size 320 --layers 1 --width 8 --steps 1 --out"
    distill(train, "run")
    whole = Path("docs").read_bytes()
    Path("docs").write_bytes(whole[:-1] + b"\1")
    assert "damaged" in refused(train, "other")


def partial_files():
    return sorted(path.name for path in Path().glob(".*partial"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_no_workers_and_the_next_clears_its_files(number):
    slow = "{% for i in range(90000 if 'slow' in messages[0].content else 0) %}{% endfor %}"
    save_chat_tokenizer("m", slow + CHATML)
    write_lines("slow.jsonl", [{"messages": chat("slow", "a")}] * 50000)
    flags = "--model m --data slow.jsonl --out slow --held-out held"
    process = psutil.Popen(
        [*COMMAND, *flags.split()],
        stderr=subprocess.PIPE,
        process_group=0,
        # A shell's background job, as this test may be, ignores Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        cores = len(os.sched_getaffinity(0))
        count = min(cores, 50000 // 256) if cores > 1 else 0
        wait_until(process, lambda: len(partial_files()) == 2 and len(process.children()) >= count)
        workers, live = process.children(), partial_files()
        documents({"text": "a"})
        with pytest.raises(SystemExit, match="slow: another run is writing"):
            prepare_here("--model m --data data.jsonl --out slow")
        assert partial_files() == live

        # A terminal sends Ctrl-C to every process of the job.
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        # The pipe ends only when the workers, which hold it too, are gone.
        assert b"Traceback" not in process.communicate(timeout=20)[1]
    finally:
        if process.poll() is None:
            process.kill()
    assert process.returncode == -number
    while any(x.is_running() and x.status() != psutil.STATUS_ZOMBIE for x in workers):
        time.sleep(0.01)
    assert partial_files() == ([] if number == signal.SIGINT else live)
    Path(".docs.0123abcd.fusel-partial").write_text("left by the last release")
    documents({"text": "a"})
    assert partial_files() == [] and not Path("slow").exists()


def test_a_record_of_8_mb_takes_little_memory():
    save_chat_tokenizer("m")
    # A fresh process starts the command, since a child's peak includes its parent's size.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    write_lines("data.jsonl", [{"messages": chat("q", TEXT * (8_000_000 // len(TEXT)))}])
    command = [
        sys.executable,
        "-c",
        measure,
        *COMMAND,
        *DATA.split(),
    ]
    assert int(subprocess.check_output(command).split()[-1]) < 500 << 10


def test_unanswered_gets_the_questions_of_both_sides_in_their_order():
    save_chat_tokenizer("m")
    records = [{"id": i, "messages": chat(f"Line {i}?", "A page.")[: 1 + i % 2]} for i in range(40)]
    documents(*records, flags="--held-out held --unanswered asked")
    assert [x.id for x in read("asked")] == list(range(0, 40, 2))
    assert len(read()) + len(read("held")) == 40 and any(x.id % 2 == 0 for x in read("held"))
    with pytest.raises(SystemExit, match="asked: this token file is not what these inputs"):
        prepare_here("--model m --data data.jsonl --out other --held-out asked")
