"""`fusel run` and `fusel ask`, as pip has installed them."""

import json
import os
import re
import signal
import subprocess
import sys
import xml.etree.ElementTree as xml
from pathlib import Path

import pytest
import torch
import transformers as hf
from conftest import ROOT, STORED, lines, log, records, run, snapshot, wait_until, weights
from families import load
from models import TEXT, chat, read_documents, save_chat_model, write_lines
from test_ranks import MPIRUN

FUSEL = Path(sys.executable).with_name("fusel")
MARKUP = "<img src=x>\n\n# [a](b) | `c`"
JOB = "run --teacher teacher --data data.jsonl --max-new-tokens 12 --keep-unfinished --device cpu"


def fusel(words, *more, **options):
    return run(FUSEL, *words.split(), *more, **options)


@pytest.fixture(autouse=True)
def inputs(in_scratch_folder):
    """A third of the questions have an answer."""
    torch.manual_seed(0)
    save_chat_model("teacher", "llama", num_hidden_layers=4)
    talks = [chat(*[f"{MARKUP} {i}", TEXT[i : i + 20]][: 1 + (i % 3 == 0)]) for i in range(120)]
    write_lines("data.jsonl", [{"id": i, "messages": talk} for i, talk in enumerate(talks)])


def changed_at(folder):
    kept = ("*.docs", "answers.jsonl", "pruned/model.safetensors")
    return {path: path.stat().st_mtime_ns for name in kept for path in Path(folder).glob(name)}


def answer_of(folder, *turns):
    """The likeliest six tokens, by `transformers`."""
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(
        chat(*turns), add_generation_prompt=True, return_tensors="pt", return_dict=False
    )
    found = load(folder).generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
    return tokenizer.decode(found, skip_special_tokens=True)


def test_a_job_that_is_killed_in_each_stage_gives_the_same_student():
    command = f"{JOB} --size 0.6 --generate.batch 2 --steps 80 --batch 1 --save-every 20 --out"
    fusel(command, "whole")
    finished = {}
    for has_begun in (
        lambda: any(Path("cut.work").glob(".data.docs*")),
        Path("cut.work/answers.jsonl.unfinished").exists,
        Path("cut.work/pruned").exists,
        lambda: lines("cut.work/run") > 30,
        Path("cut.work/shown.jsonl").exists,
    ):
        process = subprocess.Popen([FUSEL, *command.split(), "cut"], start_new_session=True)
        wait_until(process, has_begun)
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        assert finished.items() <= changed_at("cut.work").items() and not Path("cut").exists()
        finished = changed_at("cut.work")
    fusel("run --config cut.work/run.toml")
    assert finished.items() <= changed_at("cut.work").items()
    assert weights("cut") == weights("whole") == weights("whole.work/run/best")

    assert [x["id"] for x in json_lines("cut.work/answers.jsonl")] == [
        i for i in range(120) if i % 3
    ]
    both = [*read_documents("cut.work/train.docs"), *read_documents("cut.work/held.docs")]
    assert sum(counted.any() for _, counted in both) == 120
    last = records("cut.work/run")[-1]
    assert last["tokens"] < last["all_tokens"] <= 512  # A step has one row.
    assert last["all_tokens_per_second"] / last["tokens_per_second"] == pytest.approx(
        last["all_tokens"] / last["tokens"]
    )
    assert load("cut").config.intermediate_size < load("teacher").config.intermediate_size
    said = fusel("ask cut Why? --max-new-tokens 6 --device cpu")
    assert said.strip() and said == answer_of("cut", "Why?") + "\n"
    assert not {"checkpoint.safetensors", "log.jsonl"} & {x.name for x in Path("cut").iterdir()}

    card = Path("cut/README.md").read_text()
    scores = [x["eval_kl"] for x in records("cut.work/run") if "eval_kl" in x]
    assert f"<td>{scores[0]:.4f}</td>" in card and f"<td>{min(scores):.4f}</td>" in card
    assert min(scores) < scores[0] and 'size = "0.6"' in card
    shown = xml.fromstring(
        card[card.rindex("<table>") : card.rindex("</table>") + 8].replace("<br>", "\n")
    )
    assert [MARKUP in row[0].text for row in shown[1:]] == [True] * 4
    assert len(xml.parse("cut/curves.svg").findall("{*}polyline")) == 2

    Path("cut/README.md").write_text("mine")
    before = snapshot()
    assert "README.md: this job did not write" in fusel(command, "cut", status=1)
    assert snapshot() == before


def test_the_tutorial_runs_on_a_tiny_teacher(monkeypatch):
    page = (ROOT / "docs/tutorial.md").read_text()
    write, *use = re.findall(r"^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    Path("examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("PATH", f"{FUSEL.parent}:{os.environ['PATH']}")
    assert subprocess.check_output(["bash", "-ec", write], text=True) in page
    Path("questions.jsonl").write_text(
        "".join(Path("questions.jsonl").read_text().splitlines(True)[:20])
    )
    # A teacher with random weights seldom stops, and neither does its student.
    script = "".join(use).replace(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "teacher --keep-unfinished"
    )
    script = re.sub("fusel ask .*", r"\g<0> --max-new-tokens 2", script)
    said = subprocess.check_output(["bash", "-ec", script]).decode()
    assert said.count("?\n") >= 6 and Path("student/model.safetensors").exists()


def test_a_stored_record_knows_the_files_that_were_published():
    from fusel.job.publish import require_room

    assert [*require_room(STORED / "published/out", STORED / "published")] == ["README.md"]


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_toml_names_the_flags_and_the_log_is_reported_once():
    Path("more.csv").write_text("task,answer\n" + "".join(f"Line {i},page\n" for i in range(40)))
    Path("job.toml").write_text(
        """\ufeffteacher = "teacher"\r
        student = "teacher/config.json"
        out = "student"
        layers = 1
        steps = 99
        device = "cpu"
        report_to = "tensorboard"
        [train]
        lr = 0.01
        warmup = 0
        schedule = "constant"
        [[source]]
        data = "more.csv"
        prompt-column = "task"
        """
    )
    for steps in (2, 4):
        fusel("run --config job.toml --steps", steps)
    assert log("student.work/run", "lr")[1:] == [0.01] * 4
    assert load("student").config.num_hidden_layers == 1
    assert {x.name for x in Path("student.work").glob("*.docs")}.isdisjoint({"train.docs"})
    assert not Path("student.work/answers.jsonl").exists()
    config = Path("student.work/run.toml").read_text()
    assert "another --seed" in fusel("run --config job.toml --seed 1", status=1)
    assert Path("student.work/run.toml").read_text() == config and 'steps = "4"' in config

    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    files = sorted(Path("student.work/tensorboard").iterdir())
    events = [event for path in files for event in LegacyEventFileLoader(str(path)).Load()]
    assert [x.step for x in events if any(v.tag == "loss" for v in x.summary.value)] == [
        0,
        1,
        2,
        3,
        4,
    ]


def test_two_ranks_make_the_student_of_one_and_report_to_wandb(monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path("wandb").resolve()))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = f"{JOB} --generate.temperature 0 --steps 4"
    fusel(command, "--batch=4", "--out=one")
    flags = ["--batch=2", "--out=two", "--report-to=wandb", f"--launcher={MPIRUN} -n 2"]
    assert fusel(command, *flags, stderr=True).count("the first of 2 ranks") == 2
    assert json_lines("two.work/answers.jsonl") == json_lines("one.work/answers.jsonl")
    assert log("two.work/run", "tokens") == log("one.work/run", "tokens")
    assert 3 * 512 < log("two.work/run", "all_tokens")[1] <= 4 * 512
    assert log("two.work/run", "loss") == pytest.approx(log("one.work/run", "loss"), rel=1e-4)
    assert Path("two/model.safetensors").exists()

    from wandb.proto.wandb_internal_pb2 import Record

    # After a header, each record has a checksum, a length and a type, in 7 bytes.
    [sent] = (path.read_bytes()[7:] for path in Path("two.work/wandb").glob("offline*/*.wandb"))
    losses = {}
    while sent:
        end = 7 + int.from_bytes(sent[4:6], "little")
        history, sent = Record.FromString(sent[7:end]).history, sent[end:]
        for item in history.item:
            if "loss" in (item.key, *item.nested_key):
                losses[history.step.num] = float(item.value_json)
    assert losses == dict(enumerate(log("two.work/run", "loss")))


def test_the_log_is_followed_through_a_cut():
    from fusel.job.tracking import Tail

    tail = Tail(Path("log"))
    for text, gained in (
        ("1\n2\n3", [1, 2]),
        ("1\n2\n33\n", [33]),
        ("1\n2\n33\n", []),
        ("1\n2\n4\n5\n6\n", [1, 2, 4, 5, 6]),
    ):
        Path("log").write_text(text)
        assert tail.read() == gained


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--size 0.01", "cannot keep 0.01"),
        ("--prune.layers 5", "cannot keep 5 layers"),
        ("--keep-layers 0,9", "--keep-layers has 9"),
        ("--student data.jsonl", "data.jsonl"),
        ("--soft-weight 0", "nothing to learn"),
    ],
)
def test_a_bad_student_is_named_before_the_teacher_answers(flags, cause):
    assert cause in fusel(f"{JOB} --out student {flags}", status=1)
    assert not any(Path("student.work").glob("answers*"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--learning-rate 1", "no flag or key 'learning-rate'"),
        ("--prune.lr 1", "no flag or key 'prune.lr'"),
        ("--tokens x", "no flag or key 'tokens'"),
        ("--config bad.toml", "no flag or key 'train.rate'"),
        ("--config off.toml", "no flag or key 'fast'"),
        ("--config data.jsonl", "data.jsonl: Invalid"),
        ("--steps 0", "--steps"),
        ("--work student/inside", "lie apart"),
        ("--work teacher", "no job's"),
        ("--launcher absent", "not on the PATH"),
        ("--report-to me", "tensorboard or wandb"),
    ],
)
def test_a_mistake_is_named_before_any_work(flags, cause):
    Path("bad.toml").write_text("[train]\nrate = 1")
    Path("off.toml").write_text("fast = false")
    before = snapshot()
    assert cause in fusel(f"{JOB} --out student {flags}", status=1)
    assert snapshot() == before


def test_ask_answers_through_the_chat_template_as_transformers_does():
    turns = []
    for question in ("Line 1?", "And the café?"):
        turns += [question, answer_of("teacher", *turns, question)]
    flags = ["--max-new-tokens", 6, "--device", "cpu"]

    def asked(*words, **options):
        command = [FUSEL, "ask", "teacher", *map(str, words)]
        return subprocess.run(command, capture_output=True, check=True, **options).stdout.decode()

    assert asked(turns[0], *flags) == turns[1] + "\n"
    assert asked(*flags, input="Line 1?\n\nAnd the café?\n".encode()) == f"{turns[1]}\n{turns[3]}\n"
    assert asked(turns[0], *flags, "--temperature", 5) != turns[1] + "\n"
    Path("teacher/chat_template.jinja").unlink()
    assert "has no chat template" in fusel("ask teacher Why?", status=1)


def test_a_command_hides_pytorch_from_transformers():
    look = "lambda: print(__import__('transformers').is_torch_available())"
    code = f"from fusel_prepare import guarded; guarded({look})"
    assert run(sys.executable, "-c", code) == "False\n"


def test_decode_gives_text_with_the_records_ids():
    encode = hf.AutoTokenizer.from_pretrained("teacher").encode
    ids = [encode(text, add_special_tokens=False) for text in ("café", "page<|im_end|>")]
    write_lines("answers", [{"id": "a", "prompt": ids[0], "completion": ids[1], "finished": True}])
    found = json.loads(fusel("decode teacher answers"))
    assert found == {"id": "a", "prompt": "café", "completion": "page", "finished": True}
    assert "line 1 is not one of generate's" in fusel("decode teacher data.jsonl", status=1)
