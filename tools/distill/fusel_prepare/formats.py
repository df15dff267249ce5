"""The two kinds of token file. docs/formats.md has their layouts."""

import json
import struct
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash

from .sources import temporary_file
from .tokenizer import Tokenizer

# These are llm.c's magic number and version for each width of id.
HEADERS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}
TOKENS, DOCUMENTS = "fusel-tokens", "fusel-documents"
BLOCK = 1 << 22
ITEM_SIZES = {"I64": 8, "I32": 4, "BOOL": 1, "U8": 1}
# The widest types come first, so that every tensor is aligned.
COLUMNS = {
    "offsets": "I64",
    "prompt_offsets": "I64",
    "record_id_offsets": "I64",
    "tokens": "I32",
    "prompt_tokens": "I32",
    "prompt_shared": "I32",
    "counted": "BOOL",
    "record_ids": "U8",
}


class Document(NamedTuple):
    """Its prompt is ids[:prompt_shared] + prompt_tail."""

    ids: "array[int]"
    counted: bytes
    prompt_shared: int
    prompt_tail: "array[int]"
    record_id: bytes = b""


def blocks(file: IO[bytes], start: int, stop: int) -> Iterator[bytes]:
    file.seek(start)
    for first in range(start, stop, BLOCK):
        yield file.read(min(BLOCK, stop - first))


def hashed(pieces: Iterable[bytes], copy: IO[bytes] | None = None) -> str:
    checksum = xxhash.xxh3_64()
    for piece in pieces:
        checksum.update(piece)
        if copy:
            copy.write(piece)
    return str(checksum.hexdigest())


def hash_of_json(value: Any) -> str:
    return hashed([json.dumps(value, sort_keys=True, separators=(",", ":")).encode()])


def ids_in(pieces: Iterable[bytes]) -> set[int]:
    counts = (np.bincount(np.frombuffer(piece, np.int32)) for piece in pieces)
    return {id for each in counts for id in each.nonzero()[0].tolist()}


def tokenizer_mark(tokenizer: Tokenizer, used: set[int]) -> dict[str, Any]:
    base_size = tokenizer.backend.get_vocab_size(with_added_tokens=False)
    lines = (f"{id} {tokenizer.backend.id_to_token(id)}\n" for id in sorted(used) if id < base_size)
    return {
        "name": tokenizer.name[-40:],
        "base_size": base_size,
        "hash": hashed(map(str.encode, lines)),
    }


def write_stream(
    tokenizer: Tokenizer, spool: IO[bytes], file: IO[bytes], tokens: range, notes: dict[str, Any]
) -> str:
    """Writes those of the spool's int32 as llm.c does, with notes in its header's spare part."""
    if len(tokens) >= 1 << 31:
        raise SystemExit(f"{len(tokens)} tokens are over the limit of 2^31 for a file")
    part = 4 * tokens.start, 4 * tokens.stop
    used = ids_in(blocks(spool, *part))
    dtype = "uint32" if max(used, default=0) >= 1 << 16 else "uint16"
    file.seek(1024)
    narrowed = (np.frombuffer(x, np.int32).astype(dtype).tobytes() for x in blocks(spool, *part))
    notes = {
        "format": TOKENS,
        "version": 2,
        "checksum": hashed(narrowed, file),
        "tokenizer": tokenizer_mark(tokenizer, used),
    } | notes
    header = struct.pack("<3i", *HEADERS[dtype], len(tokens)).ljust(256, b"\0")
    file.seek(0)
    file.write((header + json.dumps(notes).encode()).ljust(1024, b"\0"))
    return f"{len(tokens)} tokens"


def write_documents(
    tokenizer: Tokenizer, file: IO[bytes], documents: Iterable[Document], notes: dict[str, str]
) -> str:
    """Writes safetensors a piece at a time, which that library cannot do."""
    with ExitStack() as stack:
        columns = {key: temporary_file(stack, Path(file.name)) for key in COLUMNS}
        ends = dict.fromkeys(("offsets", "prompt_offsets", "record_id_offsets"), 0)
        for key in ends:
            columns[key].write(bytes(8))
        for ids, counted, prompt_shared, prompt_tail, record_id in documents:
            for key, part in zip(ends, (ids, prompt_tail, record_id), strict=True):
                ends[key] += len(part)
                columns[key].write(struct.pack("<q", ends[key]))
            columns["tokens"].write(ids)
            columns["prompt_tokens"].write(prompt_tail)
            columns["prompt_shared"].write(struct.pack("<i", prompt_shared))
            columns["counted"].write(counted)
            columns["record_ids"].write(record_id)

        sizes = {key: column.tell() for key, column in columns.items()}
        mark = tokenizer_mark(tokenizer, ids_in(blocks(columns["tokens"], 0, sizes["tokens"])))
        tensors: dict[str, tuple[str, Iterable[bytes]]] = {
            key: (dtype, blocks(columns[key], 0, sizes[key])) for key, dtype in COLUMNS.items()
        }
        tensors |= {f"fusel_file/{name}": ("U8", [x]) for name, x in tokenizer.files.items()}
        metadata = {"format": DOCUMENTS, "version": "2", "tokenizer": json.dumps(mark)} | notes
        write_safetensors(file, tensors, metadata)
    return f"{sizes['prompt_shared'] // 4} documents, {sizes['counted']} tokens"


def write_safetensors(
    file: IO[bytes], tensors: dict[str, tuple[str, Iterable[bytes]]], metadata: dict[str, str]
) -> None:
    # The header has the checksum of what follows it, so it is written last, into room left for it.
    room = len(json.dumps([metadata, *tensors])) // 64 * 64 + 128 * (len(tensors) + 1)
    file.seek(room)
    header: dict[str, Any] = {"__metadata__": metadata}
    summary = dict(header)
    for key, (dtype, pieces) in tensors.items():
        first = file.tell() - room
        checksum = hashed(pieces, file)
        end = file.tell() - room
        shape = [(end - first) // ITEM_SIZES[dtype]]
        summary[key] = [dtype, shape, checksum]
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [first, end]}
    metadata["fusel_checksum"] = hash_of_json(summary)
    file.seek(0)
    file.write(struct.pack("<q", room - 8) + json.dumps(header).encode().ljust(room - 8))


def is_token_file(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(4096)
    llm_c = start[:8] in (struct.pack("<2i", *pair) for pair in HEADERS.values())
    return llm_c or (start[8:9] == b"{" and f'"{DOCUMENTS}"'.encode() in start)


def recipe_of(path: Path) -> str | None:
    """What a token file was made from, unless it does not say, or is damaged."""
    size = path.stat().st_size
    with open(path, "rb") as file:
        start = file.read(1024)
        try:
            if start[8:9] != b"{" or start[256:].startswith(f'{{"format": "{TOKENS}"'.encode()):
                notes = json.loads(start[256:].rstrip(b"\0"))
                whole = notes["checksum"] == hashed(blocks(file, 1024, size))
            else:
                room = min(8 + int.from_bytes(start[:8], "little"), size)
                header = json.loads(b"".join(blocks(file, 8, room)))
                notes = header.pop("__metadata__")
                stated, summary = notes.pop("fusel_checksum"), {"__metadata__": notes}
                for key, tensor in header.items():
                    first, end = (min(room + x, size) for x in tensor["data_offsets"])
                    checksum = hashed(blocks(file, first, end))
                    summary[key] = [tensor["dtype"], tensor["shape"], checksum]
                whole = stated == hash_of_json(summary)
            return str(notes["recipe"]) if whole else None
        except (ValueError, LookupError, TypeError):
            return None
