#!/usr/bin/env python3
"""Starts fusel-prepare, whose modules are beside this file. The command is a link to it."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    from fusel_prepare import start

    start()
