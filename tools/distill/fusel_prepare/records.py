"""The records of a JSON Lines or Parquet file, each with its place."""

import codecs
import glob
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from datasets import Features, IterableDataset
from pyarrow import parquet, schema

from .text import encoding_of

KEYS = {"messages", "prompt", "completion", "text", "tools", "chat_template_kwargs"}
# JSON has no bare zero, so one can stand for bytes that are not text until their line is known.
codecs.register_error("fusel-zero", lambda error: ("\0", getattr(error, "end", 0)))


class BadRecord(Exception):
    """Says what is wrong with a record. Whoever catches it knows the place."""


def parse(line: str) -> Any:
    if "\0" in line:
        raise BadRecord(
            "this is not UTF-8; pass --encoding, or name a compressed file as such, as in .gz"
        )
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        whole = line.strip() in ("[", "{", "[{")
        advice = "; JSON Lines has one whole record on each line" if whole else ""
        raise BadRecord(f"this is not JSON: {error.msg}, column {error.colno}{advice}") from None
    except (RecursionError, ValueError) as error:
        raise BadRecord(f"this JSON is past Python's limits: {error}") from None


def without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all its like, as None."""
    if isinstance(value, dict):
        return {key: without_nulls(x) for key, x in value.items() if x is not None}
    return [without_nulls(x) for x in value] if isinstance(value, list) else value


def read_records(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """A record that cannot be parsed comes as a BadRecord.

    JSON Lines are read as text. The JSON reader of `datasets` knows no line numbers, and gives all
    records one schema, which adds keys to a tool's arguments and turns some strings into dates.
    """
    if path.exists() and not path.is_file():
        raise SystemExit(f"{path}: --data must be one file, and not a folder or a pipe")
    with open(path, "rb") as file:
        start = file.read(4)
    pattern = glob.escape(str(path.absolute()))
    with tempfile.TemporaryDirectory() as cache:
        try:
            if start == b"PAR1":
                # Other columns stay unread, since `datasets` does not know every Arrow type.
                fields = parquet.read_schema(path)
                used = schema([field for field in fields if field.name in KEYS] or fields)
                rows = IterableDataset.from_parquet(
                    pattern,
                    cache_dir=cache,
                    columns=used.names,
                    features=Features.from_arrow_schema(used),
                    batch_size=256,
                )
                for number, row in enumerate(rows, 1):
                    yield f"row {number}", without_nulls(row)
                return
            decoding = {"encoding": encoding_of(start, encoding), "encoding_errors": "fusel-zero"}
            lines = IterableDataset.from_text(pattern, cache_dir=cache, **decoding)
            for number, row in enumerate(lines, 1):
                # Files that were joined with cat have a byte-order mark at each joint.
                if line := row["text"].removeprefix("\ufeff").strip():
                    try:
                        yield f"line {number}", parse(line)
                    except BadRecord as error:
                        yield f"line {number}", error
        except Exception as error:  # Arrow and the decompressors raise many kinds.
            raise SystemExit(f"{path}: {error}") from None
