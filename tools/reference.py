"""Prints docs/reference.md. Run it with a Python that has the current wheel installed."""

import ast
import os
import re
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

ROOT, PROGRAMS = Path(__file__).parents[1], Path(sys.executable).parent
COMMANDS = ["fusel run", "fusel ask", "fusel decode", "fusel-prepare"]
DISTILL = ["train", "prune", "generate", "cache", "import", "eval", "export"]
STRUCTS = {"train/trainer.h": "TrainerOptions", "train/run.h": "RunOptions"}
Row = tuple[str, str]


def flags_of(command: str) -> list[Row]:
    program, *words = command.split()
    unwrapped = os.environ | {"COLUMNS": "1000", "NO_COLOR": "1"}
    text = subprocess.check_output([PROGRAMS / program, *words, "--help"], env=unwrapped, text=True)
    rows = re.findall(r"^  (?!-h)(\S+(?: \S+)*)(?: {2,}|\n {8,})(\S.*)", text, re.MULTILINE)
    return [(flag, means[0].upper() + means[1:].rstrip()) for flag, means in rows]


def table(head: list[str], rows: list[tuple[str, ...]]) -> str:
    def line(flag: str, *cells: str) -> str:
        return " | ".join([f"| `{flag.replace(',', ', ')}`", *cells]) + " |"

    return "\n".join(
        [f"| {' | '.join(head)} |", "|---" * len(head) + "|", *(line(*x) for x in rows)]
    )


def commands() -> Iterator[str]:
    for command in COMMANDS:
        yield from (f"## {command}", table(["Argument", "Means"], [*flags_of(command)]))
    flags = {name: flags_of(f"fusel-distill {name}") for name in DISTILL}
    having = {row: [x for x in DISTILL if row in flags[x]] for x in DISTILL for row in flags[x]}
    shared = [
        (*row, "all" if names == DISTILL else ", ".join(names))
        for row, names in having.items()
        if len(names) > 1
    ]
    yield from ("## fusel-distill", "Several of its commands have these flags.")
    yield table(["Flag", "Means", "In"], [*shared])
    for name, rows in flags.items():
        yield f"### {name}"
        yield table(["Flag", "Means"], [row for row in rows if len(having[row]) == 1])


def outline(node: ast.FunctionDef | ast.ClassDef, source: list[str]) -> str:
    """Its signature, summary and arguments, and a class's fields and public methods.

    The lines are the source's own, since ruff checks the format of this page too.
    """
    first = node.body[0]
    lines = source[node.lineno - 1 : first.lineno]
    head = textwrap.dedent("\n".join([*lines[:-1], lines[-1][: first.col_offset]])).rstrip()
    summary, *rest = (ast.get_docstring(node) or "").split("\n\n")
    arguments = [x + "\n" for x in rest if x.startswith("Args:")]
    parts = ['"""' + "\n\n".join([summary, *arguments]) + '"""'] if summary else []
    if isinstance(node, ast.ClassDef):
        fields = [source[x.lineno - 1].strip() for x in node.body if isinstance(x, ast.AnnAssign)]
        parts += ["\n".join(fields)] if fields else []
        for member in node.body:
            if isinstance(member, ast.FunctionDef) and re.match("[a-z]|__init__", member.name):
                parts.append(outline(member, source))
    return head + ("\n" + textwrap.indent("\n\n".join(parts), 4 * " ") if parts else " ...")


def module(name: str) -> Iterator[str]:
    folder = ROOT / "python" / name.replace(".", "/")
    text = (folder / "__init__.py").read_text()
    body = ast.parse(text).body
    assigned = {ast.unparse(x.targets[0]): x for x in body if isinstance(x, ast.Assign)}
    public = ast.literal_eval(assigned["__all__"].value)
    written = [ast.get_source_segment(text, x) or "" for x in assigned.values()]
    parts = ["\n".join(x for x in written if "= Literal[" in x)]
    for stem in [
        "__init__",
        *(x.module for x in body if isinstance(x, ast.ImportFrom) and x.level),
    ]:
        text = (folder / f"{stem}.py").read_text() if stem else ""
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in public:
                parts.append(outline(node, text.split("\n")))
    yield from (
        f"## {name}",
        "`help()` says more about each.",
        "```py\n" + "\n\n\n".join(parts).strip() + "\n```",
    )


def structs() -> Iterator[str]:
    yield "## C++ options"
    yield "`LossOptions` has the options of `distill` above. Each header documents its structs."
    for header, name in STRUCTS.items():
        text = (ROOT / header).read_text()
        found = re.findall(rf"^struct {name} .*?^}};", text, re.DOTALL | re.MULTILINE)
        yield "\n".join(["```c++", f"// <fusel/{header}>", found[0], "```"])


def main() -> None:
    note = "This page is made from the source, and the [glossary](glossary.md) explains its terms."
    parts = ["# Reference", note, *commands(), *module("fusel.torch"), *module("fusel.hf")]
    print("\n\n".join([*parts, *structs()]))


if __name__ == "__main__":
    main()
