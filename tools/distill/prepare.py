#!/usr/bin/env python3
"""Fetches a Hugging Face model, and tokenizes a text with its tokenizer, for fusel-distill."""

import argparse
import array
import bisect
import codecs
import filecmp
import io
import itertools
import json
import os
import secrets
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

REMEDY = "run: pip install huggingface_hub 'tokenizers<1' xxhash"
try:
    import xxhash
    from tokenizers import Tokenizer
except ImportError as missing:
    raise SystemExit(f"{missing}; {REMEDY}") from None
if not hasattr(Tokenizer, "encode"):
    raise SystemExit(f"tokenizers 1 does not give the places of tokens, which are needed; {REMEDY}")

MODEL_FILES = ["*.json", "model*.safetensors", "*.txt", "*.model", "*.tiktoken", "*.jinja"]
# These are llm.c's magic number and version for each width of id.
HEADERS = {"H": (20240520, 1), "I": (20240801, 7)}
# A tokenizer needs some hundred times its input's memory, so it sees a window at a time.
WINDOW, OVERLAP = 1 << 17, 1 << 12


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
            if file.read(8) in [b"", *(struct.pack("<2i", *start) for start in HEADERS.values())]:
                return
    raise SystemExit(f"{path}: this exists and is no token file, so it will not be replaced")


def fetch(model: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        # Subfolders hold the weights in other formats, and the additional chat templates.
        others = [f"*/{pattern}" for pattern in MODEL_FILES if pattern != "*.jinja"]
        return Path(snapshot_download(model, allow_patterns=MODEL_FILES, ignore_patterns=others))
    except Exception as error:  # The hub's client raises many kinds, which vary by version.
        cause = str(error).splitlines()[0]
        raise SystemExit(f"{model}: this is no folder, and could not be fetched: {cause}") from None


def copy_model(source: Path, folder: Path) -> None:
    # The hub's cache may hold more of this model than was asked for.
    patterns = [*MODEL_FILES, "additional_chat_templates/*.jinja"]
    names = {path.relative_to(source) for pattern in patterns for path in source.glob(pattern)}
    for name in names:
        if (folder / name).exists() and not filecmp.cmp(source / name, folder / name, False):
            raise SystemExit(f"{folder / name}: this is not that model's; choose another folder")
    for name in names:
        if not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open(source / name, "rb") as original, replacing(folder / name) as copy:
                shutil.copyfileobj(original, copy)


def read_text(path: Path, encoding: str | None) -> Iterator[str]:
    """Gives the text in pieces, with Unix line endings and without a byte-order mark."""
    with open(path, "rb") as file:
        data = file.read(WINDOW)
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        decoder = codecs.getincrementaldecoder(encoding or ("utf-16" if wide else "utf-8"))()
        lines = io.IncrementalNewlineDecoder(decoder, translate=True)
        done, blank = 0, True
        while True:
            try:
                text = lines.decode(data, final=not data)
            except UnicodeDecodeError as error:
                at = done + len(data) - len(error.object) + error.start
                raise SystemExit(
                    f"{path}: byte {at} is not {error.encoding}; if this is text, pass --encoding"
                ) from None
            if "\0" in text:
                raise SystemExit(f"{path}: it has zero bytes; if this is text, pass --encoding")
            if done == 0:
                text = text.removeprefix("\ufeff")
                warn_of_json(path, text)
            blank = blank and not text.strip()
            yield text
            if not data:
                break
            done, data = done + len(data), file.read(WINDOW)
    if blank:
        raise SystemExit(f"{path}: the text is empty")


def warn_of_json(path: Path, start: str) -> None:
    if "".join(start[:200].split()).startswith(('{"', '[{"')):
        print(
            f"warning: {path} looks like JSON or JSON Lines, but --text takes it as plain text, "
            "with its braces and keys; write the text that you want into a file of its own",
            file=sys.stderr,
        )


class Window:
    """The tokens of text[first:], with their places in `text`."""

    def __init__(self, tokenizer: Tokenizer, text: str, first: int = 0) -> None:
        found = tokenizer.encode(text[first:], add_special_tokens=False)
        self.first = first
        self.ids: list[int] = found.ids
        self.offsets: list[tuple[int, int]] = found.offsets

    def index(self, place: int) -> int:
        """The number of the first token that starts at `place` or later."""
        return bisect.bisect_left(self.offsets, place - self.first, key=lambda span: span[0])

    def between(self, low: int, high: int) -> list[tuple[int, int]]:
        numbers = range(self.index(low), self.index(high))
        return [(self.ids[i], self.first + self.offsets[i][0]) for i in numbers]


def tokenize(tokenizer: Tokenizer, pieces: Iterator[str]) -> Iterator[list[int]]:
    """Gives the ids that the tokenizer would give for the whole text.

    No character is a safe place to cut for every tokenizer, and the tokens near either end of a
    window may be wrong. So windows overlap, and the next one takes over in the middle of the
    overlap only if both have the same tokens there. If they do not, the window grows.
    """
    overlap = max(OVERLAP, 8 * max(map(len, tokenizer.get_vocab()), default=0))
    least = max(WINDOW, 4 * overlap)
    text, done, wanted = "", 0, least  # The tokens that start before `done` have been given.
    for piece in pieces:
        text += piece
        if len(text) < wanted:
            continue
        end = len(text) - overlap
        window = Window(tokenizer, text[:end])
        # The next window starts where a token does, which keeps it in step within a long number.
        number = min(window.index(end - overlap), len(window.ids)) - 1
        first = window.offsets[number][0] if number > 0 else 0
        low, high = end - overlap * 3 // 4, end - overlap // 4
        shared = window.between(low, high)
        # Within a run of one token, both windows may agree and yet be out of step with its end.
        varied = len({id for id, _ in shared}) > 1
        if first > 0 and varied and shared == Window(tokenizer, text, first).between(low, high):
            yield window.ids[window.index(done) : window.index(low)]
            text, done, wanted = text[first:], low - first, least
        else:
            wanted = 2 * len(text)
    window = Window(tokenizer, text)
    yield window.ids[window.index(done) :]


def stored_ids(spool: IO[bytes], numbers: range) -> Iterator["array.array[int]"]:
    spool.seek(4 * numbers.start)
    for first in numbers[:: 1 << 20]:
        yield array.array("I", spool.read(4 * min(1 << 20, numbers.stop - first)))


def write_tokens(
    file: IO[bytes], spool: IO[bytes], numbers: range, tokenizer: Tokenizer, name: str
) -> None:
    """Writes llm.c's format, with notes in its header's spare part; see docs/formats.md."""
    if len(numbers) >= 1 << 31:
        raise SystemExit(f"{len(numbers)} tokens are over the limit of 2^31 for a file")
    used: set[int] = set()
    for ids in stored_ids(spool, numbers):
        used.update(ids)
    kind = "I" if max(used, default=0) >= 1 << 16 else "H"
    checksum = xxhash.xxh3_64()
    file.seek(1024)
    for ids in stored_ids(spool, numbers):
        data = array.array(kind, ids).tobytes()
        checksum.update(data)
        file.write(data)

    base_size = tokenizer.get_vocab_size(with_added_tokens=False)
    lines = "".join(f"{id} {tokenizer.id_to_token(id)}\n" for id in sorted(used) if id < base_size)
    mark = {
        "name": name[-40:],
        "base_size": base_size,
        "hash": xxhash.xxh3_64_hexdigest(lines.encode()),
    }
    notes = {
        "format": "fusel-tokens",
        "version": 1,
        "checksum": checksum.hexdigest(),
        "tokenizer": mark,
    }
    header = struct.pack("<3i", *HEADERS[kind], len(numbers)).ljust(256, b"\0")
    file.seek(0)
    file.write((header + json.dumps(notes).encode()).ljust(1024, b"\0"))


def load_tokenizer(folder: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise SystemExit(f"{folder / 'tokenizer.json'}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def main() -> None:
    def path(text: str) -> Path:
        if not text:
            raise argparse.ArgumentTypeError("the value is empty")
        return Path(text)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", type=path, required=True, help="a folder, or a name on huggingface.co"
    )
    parser.add_argument("--save-model", type=path, metavar="DIR", help="gets a copy of the model")
    parser.add_argument("--text", type=path, metavar="FILE")
    parser.add_argument("--encoding", help="default: UTF-8, or UTF-16 by its byte-order mark")
    parser.add_argument("--out", type=path, metavar="FILE", help="the token file")
    parser.add_argument("--held-out", type=path, metavar="FILE", help="gets the last tenth instead")
    args = parser.parse_args()
    if bool(args.text) != bool(args.out) or (args.held_out and not args.text):
        parser.error("--text and --out go together, and --held-out needs them")
    outputs = [path for path in (args.out, args.held_out) if path]
    if args.text and len({path.resolve() for path in (args.text, *outputs)}) <= len(outputs):
        parser.error("--text, --out and --held-out must be different files")
    for output in outputs:
        require_token_file_or_none(output)
    # The first piece is read now, so that a wrong file shows before a model is fetched.
    pieces = read_text(args.text, args.encoding) if args.text else iter([""])
    first_piece = next(pieces)

    folder = args.model
    if not folder.is_dir():
        folder = fetch(str(args.model))
    if args.save_model:
        copy_model(folder, args.save_model)
        folder = args.save_model
    print(f"model: {folder}")
    if not args.text:
        return
    tokenizer = load_tokenizer(folder)
    with tempfile.TemporaryFile(dir=args.out.resolve().parent) as spool, ExitStack() as written:
        for ids in tokenize(tokenizer, itertools.chain([first_piece], pieces)):
            spool.write(array.array("I", ids).tobytes())
        count = spool.tell() // 4
        kept = count - (count // 10 if args.held_out else 0)
        parts = dict(zip(outputs, (range(kept), range(kept, count)), strict=False))
        # Neither file is renamed before both are written.
        for output, numbers in parts.items():
            file = written.enter_context(replacing(output))
            write_tokens(file, spool, numbers, tokenizer, str(args.model))
            file.flush()
    for output, numbers in parts.items():
        print(f"{output}: {len(numbers)} tokens")


if __name__ == "__main__":
    try:
        main()
    except (OSError, LookupError, UnicodeError) as error:
        raise SystemExit(str(error)) from None
