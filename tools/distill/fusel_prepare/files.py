"""The files that are written. docs/formats.md has their layouts."""

import os
import secrets
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

# These are llm.c's magic number and version for each width of id.
HEADERS = {"H": (20240520, 1), "I": (20240801, 7)}
DOCUMENTS = "fusel-documents"


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Writes aside and then renames, so a run that has the old file mapped keeps it."""
    target = path.resolve()
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.fusel-partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise SystemExit(f"{path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


def require_token_file_or_none(path: Path) -> None:
    if not path.resolve().parent.is_dir():
        raise SystemExit(f"{path}: there is no folder {path.parent}")
    if not path.exists():
        return
    if path.is_file():
        with open(path, "rb") as file:
            start = file.read(4096)
        if start[:8] in [b"", *(struct.pack("<2i", *pair) for pair in HEADERS.values())]:
            return
        if start[8:9] == b"{" and f'"{DOCUMENTS}"'.encode() in start:
            return
    raise SystemExit(f"{path}: this exists and is no token file, so it will not be replaced")
