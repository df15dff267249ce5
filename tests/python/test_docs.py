"""The docs' Python is run, and their C++ and CMake come from files that CI builds."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BUILT = {
    "cpp": ["examples/*.cpp", "losses/**/*.h", "ops/*.cpp", "tensor/kernels/*.h"],
    "cmake": ["tests/consumer/CMakeLists.txt"],
}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@each_page
def test_code(page):
    for language, patterns in BUILT.items():
        built = ["".join(f.read_text().split()) for p in patterns for f in ROOT.glob(p)]
        for block in blocks(page, language):
            for part in block.split("\n\n"):
                assert any("".join(part.split()) in text for text in built), part
    # It has a process of its own, as it may patch TRL.
    subprocess.run([sys.executable, "-c", "\n".join(blocks(page, "python"))], check=True)


def test_the_reference_is_current():
    made = subprocess.check_output([sys.executable, ROOT / "tools/reference.py"], text=True)
    assert made == (ROOT / "docs/reference.md").read_text(), "remake it with tools/reference.py"
    # It must not lose a flag that the help has in an unforeseen form.
    for command in ("fusel run", "fusel-prepare", "fusel-distill train", "fusel-distill generate"):
        program, *words = command.split()
        text = run(Path(sys.executable).with_name(program), *words, "--help")
        for flag in re.findall(r"^  (--[a-z-]+)", text, re.MULTILINE):
            assert re.search(rf"^\| `{flag}[ `]", made, re.MULTILINE), flag


@each_page
def test_links(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for target, anchor in re.findall(r"[^[]\]\(([^)#:]*)(?:#([^)]+))?\)", prose):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in titles], anchor
