"""The records of a file, each with its place.

The readers of `datasets` give all records one schema, which adds keys to a tool's arguments and
turns "007" into 7, and they stop at the first bad line. So the libraries under them are called.
"""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow
from pyarrow import parquet

from .report import BadRecord
from .sources import Shard, encoding_of, open_bytes

LIMIT = 1 << 25
TOO_LONG = f"a record may have at most {LIMIT} characters"
# A line that starts so is a comment, or the fence of a block that was pasted from Markdown.
REMARKS = ("#", "//", "```")
REMARK = rf"(?:{'|'.join(REMARKS)}).*"
# JSON is left as text, for the workers to parse.
Raw = str | dict[str, Any] | BadRecord
Records = Iterator[tuple[str, Raw]]


def column_name(key: str) -> str:
    return key.strip().lower()


def require_decoded(text: str) -> None:
    try:
        (text + "\udc00" * ("\0" in text)).encode()
    except UnicodeEncodeError:
        raise BadRecord("this is not UTF-8; pass --encoding") from None


def parse(raw: Raw) -> dict[str, Any]:
    if isinstance(raw, BadRecord):
        raise raw
    if isinstance(raw, dict):
        return raw
    require_decoded(raw)
    try:
        record = json.loads(raw)
    except json.JSONDecodeError as error:
        raise BadRecord(f"this is not JSON: {error.msg}", f"column {error.colno}") from None
    except ValueError as error:
        raise BadRecord(f"this JSON is past Python's limits: {error}") from None
    if not isinstance(record, dict):
        raise BadRecord("a record must be an object")
    return record


def json_lines(text: IO[str]) -> Records:
    for number, line in enumerate(iter(lambda: text.readline(LIMIT + 1), ""), 1):
        if len(line) > LIMIT:
            yield f"line {number}", BadRecord(TOO_LONG)
            while line and line[-1] not in "\r\n":
                line = text.readline(LIMIT)
        # Files that were joined with cat have a byte-order mark at each joint.
        elif (line := line.removeprefix("\ufeff").strip()) and not line.startswith(REMARKS):
            yield f"line {number}", line.removesuffix(",")


def json_values(text: IO[str]) -> Records:
    """The elements of an array, or indented objects in a row, without holding the whole file."""
    between, decode = re.compile(rf"(?:[\s,\[\]\ufeff]|{REMARK}\n)*"), json.JSONDecoder().raw_decode
    buffer, at, line, number, depth = "", 0, 1, 0, 0
    while True:
        gap = between.match(buffer, at)
        assert gap
        brackets = re.sub(REMARK, "", gap[0])
        depth += brackets.count("[") - brackets.count("]")
        line, at = line + gap[0].count("\n"), gap.end()
        try:
            end = decode(buffer, at)[1]
        except RecursionError:
            raise ValueError(f"line {line}: this JSON is nested past Python's limits") from None
        except json.JSONDecodeError as error:
            if len(buffer) - at <= LIMIT and (more := text.read(max(1 << 18, len(buffer) - at))):
                buffer, at = buffer[at:] + more, 0
                continue
            if depth == 0 and re.fullmatch(f"(?:{REMARK})?", buffer[at:]):
                return
            line += buffer.count("\n", at, error.pos)
            cause = "the file is cut short" if at == len(buffer) else error.msg
            advice = f"; {TOO_LONG}" if len(buffer) - at > LIMIT else ""
            raise ValueError(f"line {line}: this is not JSON: {cause}{advice}") from None
        number += 1
        yield f"record {number}", buffer[at:end]
        line, at = line + buffer.count("\n", at, end), end


def whole_lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(LIMIT + 1):
        if len(line) > LIMIT:
            raise ValueError(TOO_LONG)
        yield line.removeprefix("\ufeff")


def table_rows(text: IO[str], known: Collection[str]) -> Records:
    """The header is the first line in which some delimiter sets off a known column."""
    csv.field_size_limit(LIMIT)
    lines = whole_lines(text)
    top = list(itertools.islice(lines, 20))
    for skipped, line in enumerate(top):  # noqa: B007
        splits = {x: next(csv.reader([line], delimiter=x, skipinitialspace=True)) for x in ",;\t|"}
        delimiter = max(splits, key=lambda x: sum(column_name(y) in known for y in splits[x]))
        header = [column_name(name) for name in splits[delimiter]]
        if any(name in known for name in header):
            break
    else:
        require_decoded("".join(top))
        raise ValueError(
            f"this is neither JSON nor a table with a known column, as it starts {top[0]!r:.100}; "
            "name the columns with --prompt-column and its like, or pass a plain text as --text"
        )
    if twice := [name for name in header if name in known and header.count(name) > 1]:
        raise ValueError(f"two columns are named {twice[0]!r}")
    rows = csv.reader(
        itertools.chain(top[skipped + 1 :], lines),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in line,
        strict=True,
    )
    while True:
        place = f"line {skipped + rows.line_num + 2}"
        try:
            row = next(rows, None)
            if row is None:
                return
            require_decoded("".join(row))
            if any(row[len(header) :]):
                raise BadRecord("it has more cells than the header; quote those with a delimiter")
            # Files that were joined with cat have a header at each joint.
            if "".join(row).strip(" \t`") and row != splits[delimiter]:
                yield place, dict(itertools.zip_longest(header, row[: len(header)]))
        except csv.Error as error:
            yield place, BadRecord(f"this is not CSV: {error}")
        except BadRecord as error:
            yield place, error


def without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all its like, as None."""
    if isinstance(value, dict):
        return {key: without_nulls(x) for key, x in value.items() if x is not None}
    return [without_nulls(x) for x in value] if isinstance(value, list) else value


def arrow_values(column: pyarrow.Array) -> list[Any]:
    values = [without_nulls(x) for x in column.to_pylist(maps_as_pydicts="strict")]
    if "arrow.json" not in str(column.type):
        return values
    # `datasets` stores objects of differing keys as JSON.
    from datasets import Features

    features = Features.from_arrow_schema(pyarrow.schema({"column": column.type}))
    return list(features.decode_column(column.to_pylist(), "column"))


def arrow_rows(batches: Iterable[Any], names: list[str], known: Collection[str]) -> Records:
    """Other columns, which may hold images, stay unread, and are only named."""
    numbers = itertools.count(1)
    for batch in batches:
        for first in range(0, len(batch), 256):
            part = batch.slice(first, 256)
            used = {x: arrow_values(part[x]) for x in names if column_name(x) in known}
            for row in range(len(part)):
                yield f"row {next(numbers)}", {x: used[x][row] if x in used else ... for x in names}


def read_records(shard: Shard, encoding: str | None, known: Collection[str]) -> Records:
    """`known` has the names of the columns that mean something."""
    with open_bytes(shard) as file:
        start = file.peek(4096)[:4096]
        if start.startswith(b"PAR1"):
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            names = table.schema_arrow.names
            used = [name for name in names if column_name(name) in known] or names[:1]
            yield from arrow_rows(table.iter_batches(256, columns=used), names, known)
        elif start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            # Arrow's file format is its stream format, between a magic number and an index.
            file.read(start.index(b"\xff\xff\xff\xff"))
            stream = pyarrow.ipc.open_stream(file)
            yield from arrow_rows(stream, stream.schema.names, known)
        else:
            encoding = encoding_of(file, encoding)
            # Bytes that are not text are found later, when their line is known.
            text = io.TextIOWrapper(file, encoding, "surrogateescape")
            head = re.sub(rf"^(?:[\s\ufeff]|{REMARK}\n)*", "", start.decode(encoding, "replace"))
            suffixes = "".join(Path(shard.name).suffixes).lower()
            if head.startswith("[") and "sv" not in suffixes or re.match(r"\{\s*\n", head):
                yield from json_values(text)
            elif head.startswith("{") or not head or "json" in suffixes:
                yield from json_lines(text)
            else:
                yield from table_rows(text, known)
