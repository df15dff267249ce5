"""The docs' Python is run, and their C++ and CMake come from files that CI builds."""

import re
import subprocess
import sys

import pytest
from conftest import ROOT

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


@each_page
def test_links(page):
    for target in re.findall(r"[^[]\]\(([^)#:]+)[#)]", page.read_text()):
        assert (page.parent / target).exists(), target
