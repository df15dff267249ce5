"""`fusel run`. Each program knows its own finished work, so a job that is repeated goes on."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from fusel_prepare.command import main as prepare
from fusel_prepare.hub import located

from .answers import decoded, load_tokenizer, prompts_in, tensors_in
from .card import card, curves
from .programs import execute, output_of
from .publish import publish, require_room, write_file
from .recipe import HELP, SIZES, Flags, Recipe, read_recipe, words_of
from .tracking import Record, Tail, Tracker

SHOWN_QUESTIONS, SHOWN_TOKENS = 4, 200


def shortened(path: Path) -> Path:
    """For the messages of the stages, which must not take it for a flag."""
    short = Path(os.path.relpath(path))
    return path if str(short).startswith(("-", ".")) else short


def say(text: str) -> None:
    print(f"== {text}", file=sys.stderr, flush=True)


class Job:
    def __init__(self, recipe: Recipe) -> None:
        """Checks all that needs no model."""
        self.recipe = recipe
        out = Path(recipe.needed("out")).resolve()
        work = Path(recipe.value("work") or f"{out}.work").resolve()
        if work.is_relative_to(out) or out.is_relative_to(work):
            raise SystemExit("fusel run: --work and --out must lie apart")
        self.name, self.out, self.work = out.name, shortened(out), shortened(work)
        if any(self.work.glob("[!.]*")) and not (self.work / "run.toml").exists():
            raise SystemExit(f"{self.work}: this folder is no job's; choose another --work")
        require_room(self.out, self.work)
        self.launcher = shlex.split(recipe.value("launcher") or "")
        if self.launcher and not shutil.which(self.launcher[0]):
            raise SystemExit(f"fusel run: the launcher {self.launcher[0]!r} is not on the PATH")
        for stage in ("generate", "prune", "train"):
            output_of(stage, [*words_of(recipe.flags_for(stage)), "--help"])  # That checks values.
        self.training, self.pruning = recipe.flags_for("train"), recipe.flags_for("prune")
        is_chosen = "student" in recipe.flags or "keep-layers" in self.training
        if not is_chosen and not self.pruning.keys() & SIZES:
            self.pruning["size"] = ["0.5"]
        self.tracker = Tracker(recipe.value("report-to"), self.work)
        say("the models")
        self.teacher = located(recipe.needed("teacher"))
        student = recipe.value("student")
        self.student = located(student) if student else self.teacher

    def prepare(self, data: list[str], **outputs: Path) -> None:
        files = {name.replace("_", "-"): [str(path)] for name, path in outputs.items()}
        flags = self.recipe.flags_for("prepare") | files
        prepare([f"--model={self.teacher}", *words_of(flags), *data])
        sys.stdout.flush()  # In a log file, its lines would otherwise come after the next stage's.

    def make_documents(self) -> tuple[Path, Path]:
        """Returns those to train on, and those that are held out."""
        say("the data")
        data = self.recipe.data_words()
        train, held, prompts = (self.work / f"{x}.docs" for x in ("data", "data-held", "prompts"))
        self.prepare(data, out=train, held_out=held, unanswered=prompts)
        self.check_student(train)
        if not len(*tensors_in(prompts, "prompt_shared")):
            return train, held

        say("the teacher's answers")
        answers = self.work / "answers.jsonl"
        files = ["--model", self.teacher, "--tokens", prompts, "--out", answers]
        execute("generate", [*files, *words_of(self.recipe.flags_for("generate"))], self.launcher)
        has_answers = any(tensors_in(path, "counted")[0].any() for path in (train, held))
        train, held = self.work / "train.docs", self.work / "held.docs"
        self.prepare(
            [*(data if has_answers else []), f"--data={answers}"], out=train, held_out=held
        )
        return train, held

    def check_student(self, tokens: Path) -> None:
        """A size or a tokenizer that will be refused should be so before the long stages."""
        flags = self.training | {x: self.pruning[x] for x in self.pruning if x in SIZES}
        files = ["--teacher", self.teacher, "--student", self.student, "--tokens", tokens]
        files += ["--out", self.work / "run", "--check"]
        print(output_of("train", [*files, *words_of(flags)]), end="", flush=True)

    def train(self, tokens: Path, held: Path) -> None:
        flags, start = self.training, self.student
        if start.is_dir() and self.pruning.keys() & SIZES:
            say("pruning")
            start, flags = self.work / "pruned", {x: flags[x] for x in flags if x not in SIZES}
            files = ["--model", self.student, "--tokens", tokens, "--out", start]
            execute("prune", [*files, *words_of(self.pruning)])
        say("training")
        files = ["--teacher", self.teacher, "--student", start, "--out", self.work / "run"]
        files += ["--tokens", tokens, "--eval-tokens", held, "--resume"]
        with self.tracker.following(self.work / "run/log.jsonl") as send:
            execute("train", [*files, *words_of(flags)], self.launcher, send)

    def compared(self, student: Path, prompts: list[list[int]]) -> list[tuple[Record, Record]]:
        """The teacher's and the student's likeliest answers."""
        tokenizer, questions = load_tokenizer(student), self.work / "shown.docs"
        lines = self.work / "shown.jsonl"
        write_file(lines, (f"{json.dumps({'prompt': x})}\n".encode() for x in prompts))
        self.prepare([f"--data={lines}"], out=questions)
        given = self.recipe.flags_for("generate")
        flags: Flags = {name: given[name] for name in ("device", "dtype") if name in given}
        flags |= {"temperature": ["0"], "max-new-tokens": [str(SHOWN_TOKENS)], "overwrite": []}
        of_teacher = {name: given[name] for name in given if name == "teacher-dtype"}

        def answers(model: Path, out: Path, more: Flags) -> Iterable[Record]:
            files = ["--model", model, "--tokens", questions, "--out", out]
            output_of("generate", [*files, *words_of(flags | more)])
            return decoded(tokenizer, out, with_special_tokens=False)

        taught = answers(self.teacher, self.work / "shown-teacher.jsonl", of_teacher)
        learnt = answers(student, self.work / "shown-student.jsonl", {})
        return [*zip(taught, learnt, strict=True)]

    def finish(self, held: Path) -> None:
        say("the model card")
        best = self.work / "run/best"
        prompts = [*prompts_in(held)]
        spread = prompts[:: max(1, len(prompts) // SHOWN_QUESTIONS)][:SHOWN_QUESTIONS]
        answers = self.compared(best, spread) if spread else []
        log = Tail(self.work / "run/log.jsonl").read()
        text = card(self.recipe, self.name, self.teacher, best, log, answers)
        publish(best, {"README.md": text, "curves.svg": curves(log)}, self.out, self.work)
        print(f"{self.out}: the student; try: fusel ask {shlex.quote(str(self.out))}")


def run(words: list[str]) -> None:
    if not words or {"-h", "--help"} & set(words):
        print(HELP)
        return
    job = Job(read_recipe(words))
    job.work.mkdir(parents=True, exist_ok=True)
    config, text = job.work / "run.toml", [job.recipe.to_toml().encode()]
    # Until a model is trained, there is no recipe to lose. Then train must accept the new one.
    if not (job.work / "run/checkpoint.safetensors").exists():
        write_file(config, text)
    tokens, held = job.make_documents()
    job.train(tokens, held)
    write_file(config, text)
    job.finish(held)
