"""Starts the wheel's copy of fusel-distill. This imports no PyTorch, which takes seconds."""

import os
import sys
from pathlib import Path

DISTILL = Path(__file__).with_name("fusel-distill")


def environment() -> dict[str, str]:
    """This process's, with the libraries of NVIDIA's wheels last on the loader's path."""
    wheels = [str(lib) for site in sys.path if site for lib in Path(site).glob("nvidia/*/lib")]
    own = os.environ.get("LD_LIBRARY_PATH")
    return os.environ | {"LD_LIBRARY_PATH": ":".join([own, *wheels] if own else wheels)}


def distill() -> None:
    os.execve(DISTILL, ["fusel-distill", *sys.argv[1:]], environment())
