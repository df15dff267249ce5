"""Which files may be written, and writing them whole or not at all."""

import fcntl
import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from .formats import is_token_file, recipe_of

PARTIAL = ".prepare.fusel-partial"


def lock(file: IO[bytes]) -> None:
    """A run holds this lock on its partial file for as long as it lives."""
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    # Whoever held the lock last may have renamed or removed the file since it was opened.
    if not os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)):
        raise BlockingIOError


def clear_partial_files(target: Path) -> None:
    """Removes what killed runs have left in its folder. The second pattern is of older releases."""
    for pattern in (f".*{PARTIAL}", f".{glob.escape(target.name)}.????????.fusel-partial"):
        for path in target.parent.glob(pattern):
            with suppress(OSError), open(path, "r+b") as file:
                lock(file)
                path.unlink()


@contextmanager
def partial_file(path: Path) -> Iterator[IO[bytes]]:
    """A hidden file beside `path`, which is removed unless `commit` has renamed it."""
    target = path.resolve()
    clear_partial_files(target)
    partial = target.with_name(f".{os.fsdecode(os.fsencode(target.name)[-200:])}{PARTIAL}")
    try:
        file = open(partial, "xb")  # noqa: SIM115
        lock(file)
    except (FileExistsError, BlockingIOError):
        raise SystemExit(f"{path}: another run is writing this file") from None
    except OSError as error:
        raise SystemExit(f"{path}: {error.strerror}") from None
    try:
        yield file
    except OSError as error:
        raise SystemExit(f"{error.filename or path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            lock(file)
            partial.unlink()
        with suppress(OSError):  # On a full disk, closing fails as the writing did.
            file.close()


def commit(files: dict[Path, IO[bytes]]) -> None:
    """None is renamed before all are on the disk. A run that has an old one mapped keeps it."""
    for file in files.values():
        file.flush()
        os.fsync(file.fileno())
    for path, file in files.items():
        Path(file.name).replace(path.resolve())


def require_token_file_or_none(path: Path) -> None:
    if not path.resolve().parent.is_dir():
        raise SystemExit(f"{path}: there is no folder {path.parent}")
    if path.exists() and not (path.is_file() and (is_token_file(path) or not path.stat().st_size)):
        raise SystemExit(f"{path}: this exists and is no token file, so it will not be replaced")


def is_finished(path: Path, recipe: str) -> bool:
    """Whether this very command has made the file. Any other token file there is refused."""
    if not path.exists() or not path.stat().st_size:
        return False
    if recipe_of(path) != recipe:
        raise SystemExit(
            f"{path}: this token file is not what these inputs and settings make; "
            "pass --overwrite to replace it"
        )
    return True
