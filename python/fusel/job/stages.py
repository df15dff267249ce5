"""`fusel run`. Each program knows its own finished work, so a job that is repeated goes on."""

import json
import shlex
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from fusel_prepare.command import main as prepare
from fusel_prepare.hub import fetch

from .answers import decoded, prompts_in
from .card import card, curves
from .programs import execute, output_of
from .publish import publish, require_room, write_file
from .recipe import HELP, SIZES, Flags, Recipe, read_recipe, words_of
from .tracking import Record, Tracker, read_log

SHOWN_QUESTIONS, SHOWN_TOKENS = 4, 200


def located(model: str) -> Path:
    return Path(model) if Path(model).exists() else fetch(model)


def say(text: str) -> None:
    print(f"== {text}", file=sys.stderr, flush=True)


class Job:
    def __init__(self, recipe: Recipe) -> None:
        """Checks all that needs no model."""
        self.recipe = recipe
        self.out = Path(recipe.needed("out")).resolve()
        self.work = Path(recipe.value("work") or f"{self.out}.work").resolve()
        if self.work.is_relative_to(self.out) or self.out.is_relative_to(self.work):
            raise SystemExit("fusel run: --work and --out must lie apart")
        if any(self.work.glob("[!.]*")) and not (self.work / "run.toml").exists():
            raise SystemExit(f"{self.work}: this folder is no job's; choose another --work")
        require_room(self.out, self.work)
        self.launcher = shlex.split(recipe.value("launcher") or "")
        if self.launcher and not shutil.which(self.launcher[0]):
            raise SystemExit(f"fusel run: the launcher {self.launcher[0]!r} is not on the PATH")
        for stage in ("generate", "prune", "train"):
            output_of(stage, [*words_of(recipe.flags_for(stage)), "--help"])  # That checks values.
        self.tracker = Tracker(recipe.value("report-to"), self.work)
        say("the models")
        self.teacher = located(recipe.needed("teacher"))
        student = recipe.value("student")
        self.student = located(student) if student else self.teacher

    def prepare(self, data: list[str], out: str, *more: object) -> Path:
        flags = words_of(self.recipe.flags_for("prepare"))
        prepare(
            [*map(str, ["--model", self.teacher, *flags, *data, "--out", self.work / out, *more])]
        )
        return self.work / out

    def prepare_prompts(self, records: Iterable[Record], name: str) -> Path:
        lines = self.work / f"{name}.jsonl"
        write_file(lines, (f"{json.dumps(record)}\n".encode() for record in records))
        return self.prepare([f"--data={lines}"], f"{name}.docs")

    def make_documents(self) -> None:
        say("the data")
        data = self.recipe.data_words()
        documents = self.prepare(data, "all.docs")
        kinds = {is_answered for _, is_answered in prompts_in(documents)}
        if False in kinds:
            say("the teacher's answers")
            if True in kinds:
                bare = (record for record, is_answered in prompts_in(documents) if not is_answered)
                documents = self.prepare_prompts(bare, "prompts")
            answers = self.work / "answers.jsonl"
            files = ["--model", self.teacher, "--tokens", documents, "--out", answers]
            flags = words_of(self.recipe.flags_for("generate"))
            execute("generate", [*files, *flags], self.launcher)
            data = [*(data if True in kinds else []), f"--data={answers}"]
        self.prepare(data, "train.docs", "--held-out", self.work / "held.docs")

    def train(self) -> None:
        flags, start = self.recipe.flags_for("train"), self.student
        tokens = ["--tokens", self.work / "train.docs"]
        pruning = self.recipe.flags_for("prune")
        is_chosen = {"student", "keep-layers"} & self.recipe.flags.keys()
        if not is_chosen and not pruning.keys() & SIZES:
            pruning["size"] = ["0.5"]
        if start.is_dir() and pruning.keys() & SIZES:
            say("pruning")
            start, flags = self.work / "pruned", {x: flags[x] for x in flags if x not in SIZES}
            execute("prune", ["--model", self.student, *tokens, "--out", start, *words_of(pruning)])
        say("training")
        files = ["--teacher", self.teacher, "--student", start, "--out", self.work / "run"]
        files += [*tokens, "--eval-tokens", self.work / "held.docs", "--resume"]
        with self.tracker.following(self.work / "run/log.jsonl") as send:
            execute("train", [*files, *words_of(flags)], self.launcher, send)

    def compared(self, student: Path, questions: Path) -> list[tuple[Record, Record]]:
        """The teacher's and the student's likeliest answers."""
        given = self.recipe.flags_for("generate")
        flags: Flags = {name: given[name] for name in ("device", "dtype") if name in given}
        flags |= {"temperature": ["0"], "max-new-tokens": [str(SHOWN_TOKENS)], "overwrite": []}
        of_teacher = {name: given[name] for name in given if name == "teacher-dtype"}

        def answers(model: Path, out: Path, more: Flags) -> Iterable[Record]:
            files = ["--model", model, "--tokens", questions, "--out", out]
            output_of("generate", [*files, *words_of(flags | more)])
            return decoded(student, out, with_special_tokens=False)

        taught = answers(self.teacher, self.work / "shown-teacher.jsonl", of_teacher)
        learnt = answers(student, self.work / "shown-student.jsonl", {})
        return [*zip(taught, learnt, strict=True)]

    def finish(self) -> None:
        say("the model card")
        best = self.work / "run/best"
        prompts = [record for record, _ in prompts_in(self.work / "held.docs") if record["prompt"]]
        spread = prompts[:: max(1, len(prompts) // SHOWN_QUESTIONS)][:SHOWN_QUESTIONS]
        answers = self.compared(best, self.prepare_prompts(spread, "shown")) if spread else []
        log = read_log(self.work / "run/log.jsonl")
        text = card(self.recipe, self.out.name, self.teacher, best, log, answers)
        publish(best, {"README.md": text, "curves.svg": curves(log)}, self.out, self.work)
        print(f"{self.out}: the student; try: fusel ask {shlex.quote(str(self.out))}")


def run(words: list[str]) -> None:
    if not words or {"-h", "--help"} & set(words):
        print(HELP)
        return
    job = Job(read_recipe(words))
    job.work.mkdir(parents=True, exist_ok=True)
    write_file(job.work / "run.toml", [job.recipe.to_toml().encode()])
    job.make_documents()
    job.train()
    job.finish()
