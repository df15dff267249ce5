"""examples/own_loss.cpp, built as a user builds it: against the installed package."""

import subprocess
from pathlib import Path

import torch
import transformers as hf
from conftest import BIN, ROOT, lines, log, prepare_here, wait_until, weights
from families import load
from models import STOP, TEXT, chat, save_chat_model, write_lines

PROJECT = f"""
cmake_minimum_required(VERSION 3.25)
project(own CXX)
find_package(fusel 0.2 REQUIRED)
add_executable(own_loss {ROOT}/examples/own_loss.cpp)
target_link_libraries(own_loss PRIVATE fusel::fusel)
"""


def test_it_is_killed_resumes_to_the_same_bits_and_loads_in_transformers():
    assert len((ROOT / "examples/own_loss.cpp").read_text().splitlines()) <= 60
    Path("CMakeLists.txt").write_text(PROJECT)
    for flags in (
        ["--install", BIN.parent, "--prefix", "installed"],
        ["-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={Path.cwd()}/installed"],
        ["--build", "build"],
    ):
        subprocess.run(["cmake", *flags], check=True, stdout=subprocess.DEVNULL)

    torch.manual_seed(0)
    save_chat_model("teacher", "llama", num_hidden_layers=4)
    talks = [chat(TEXT[i : i + 5 + i % 7], TEXT[i : i + 20 + i * i % 60]) for i in range(1000)]
    write_lines("data.jsonl", [{"messages": talk} for talk in talks])
    prepare_here("--model teacher --data data.jsonl --out docs")
    command = ["build/own_loss", "teacher", "docs"]
    subprocess.run([*command, "whole"], check=True)
    process = subprocess.Popen([*command, "killed"])
    wait_until(process, lambda: lines("killed") > 30)
    process.kill()
    process.wait()
    assert not Path("killed/model.safetensors").exists()
    subprocess.run([*command, "killed"], check=True)
    assert weights("killed") == weights("whole")
    assert log("killed", "cosine") == log("whole", "cosine")
    assert log("whole", "on_policy")[:8] == [False, False, False, True] * 2
    assert sum(log("whole", "kl")[-20:]) < 0.8 * sum(log("whole", "kl")[:20])

    student = load("killed")
    assert student.config.num_hidden_layers == 2 and student.config.eos_token_id == STOP
    saved, given = (hf.AutoTokenizer.from_pretrained(name) for name in ("killed", "teacher"))
    assert saved.apply_chat_template(talks[9]) == given.apply_chat_template(talks[9])
