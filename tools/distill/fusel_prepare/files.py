"""The files that are written. docs/formats.md has their layouts."""

import array
import json
import os
import secrets
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import xxhash
from tokenizers import Tokenizer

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


def stored(spool: IO[bytes], kind: str, numbers: range) -> Iterator["array.array[int]"]:
    """Reads these elements of a temporary file in pieces. `kind` is a type code of `array`."""
    size = array.array(kind).itemsize
    spool.seek(size * numbers.start)
    for first in numbers[:: 1 << 20]:
        yield array.array(kind, spool.read(size * min(1 << 20, numbers.stop - first)))


def ids_in(spool: IO[bytes], numbers: range) -> set[int]:
    used: set[int] = set()
    for ids in stored(spool, "I", numbers):
        used.update(ids)
    return used


def tokenizer_mark(tokenizer: Tokenizer, name: str, used: set[int]) -> dict[str, Any]:
    base_size = tokenizer.get_vocab_size(with_added_tokens=False)
    lines = "".join(f"{id} {tokenizer.id_to_token(id)}\n" for id in sorted(used) if id < base_size)
    return {
        "name": name[-40:],
        "base_size": base_size,
        "hash": xxhash.xxh3_64_hexdigest(lines.encode()),
    }


def write_hashed(file: IO[bytes], pieces: Iterable["array.array[int]"]) -> str:
    checksum = xxhash.xxh3_64()
    for piece in pieces:
        checksum.update(piece.tobytes())
        file.write(piece)
    return str(checksum.hexdigest())


def write_stream(
    file: IO[bytes], spool: IO[bytes], numbers: range, tokenizer: Tokenizer, name: str
) -> None:
    """Writes llm.c's format, with notes in its header's spare part."""
    if len(numbers) >= 1 << 31:
        raise SystemExit(f"{len(numbers)} tokens are over the limit of 2^31 for a file")
    used = ids_in(spool, numbers)
    kind = "I" if max(used, default=0) >= 1 << 16 else "H"
    file.seek(1024)
    checksum = write_hashed(file, (array.array(kind, ids) for ids in stored(spool, "I", numbers)))
    notes = {
        "format": "fusel-tokens",
        "version": 1,
        "checksum": checksum,
        "tokenizer": tokenizer_mark(tokenizer, name, used),
    }
    header = struct.pack("<3i", *HEADERS[kind], len(numbers)).ljust(256, b"\0")
    file.seek(0)
    file.write((header + json.dumps(notes).encode()).ljust(1024, b"\0"))


class DocumentSpool:
    """Collects documents in three temporary files, and then writes ranges of them."""

    def __init__(self, tokens: IO[bytes], counted: IO[bytes], offsets: IO[bytes]) -> None:
        self.tokens, self.counted, self.offsets = tokens, counted, offsets
        self.size = 0
        offsets.write(array.array("q", [0]))

    def add(self, ids: list[int], counted: list[bool]) -> None:
        self.tokens.write(array.array("I", ids))
        self.counted.write(bytes(counted))
        self.offsets.write(array.array("q", [self.counted.tell()]))
        self.size += 1

    def tokens_of(self, documents: range) -> range:
        first, end = (
            next(stored(self.offsets, "q", range(at, at + 1)))[0]
            for at in (documents.start, documents.stop)
        )
        return range(first, end)

    def write(self, file: IO[bytes], documents: range, tokenizer: Tokenizer, name: str) -> None:
        """Writes safetensors a piece at a time, which that library cannot do."""
        numbers = self.tokens_of(documents)
        bounds = range(documents.start, documents.stop + 1)
        offsets = (
            array.array("q", (offset - numbers.start for offset in piece))
            for piece in stored(self.offsets, "q", bounds)
        )
        mark = tokenizer_mark(tokenizer, name, ids_in(self.tokens, numbers))
        metadata = {"format": DOCUMENTS, "version": "1", "tokenizer": json.dumps(mark)}
        header: dict[str, Any] = {"__metadata__": metadata}
        summary = dict(header)
        room = 2048
        file.seek(room)
        for key, dtype, length, pieces in (
            ("offsets", "I64", len(bounds), offsets),
            ("tokens", "I32", len(numbers), stored(self.tokens, "I", numbers)),
            ("counted", "BOOL", len(numbers), stored(self.counted, "B", numbers)),
        ):
            first = file.tell() - room
            summary[key] = [dtype, [length], write_hashed(file, pieces)]
            place = [first, file.tell() - room]
            header[key] = {"dtype": dtype, "shape": [length], "data_offsets": place}
        compact = json.dumps(summary, sort_keys=True, separators=(",", ":"))
        metadata["fusel_checksum"] = xxhash.xxh3_64_hexdigest(compact.encode())
        file.seek(0)
        file.write(struct.pack("<q", room - 8) + json.dumps(header).encode().ljust(room - 8))
