"""Prints the build, its libraries and the devices, as a report of a fault should have them."""

import platform
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from ._commands import DISTILL, environment

found = [f"Python {platform.python_version()}"]
for package in ("fusel", "torch", "transformers", "peft", "trl"):
    with suppress(PackageNotFoundError):
        found.append(f"{package} {version(package)}")
print(", ".join(found), flush=True)
raise SystemExit(subprocess.call([DISTILL, "--version"], env=environment()))
