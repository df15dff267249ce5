#!/usr/bin/env python3
"""Starts fusel-prepare, whose modules are beside this file. Its other names are links to it."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    try:
        from fusel_prepare.command import main

        main()
    except ModuleNotFoundError as missing:
        needed = "datasets huggingface_hub jinja2 'tokenizers<1' transformers xxhash"
        raise SystemExit(f"{missing}; run: pip install {needed}") from None
    except (OSError, LookupError, UnicodeError) as error:
        raise SystemExit(str(error)) from None
