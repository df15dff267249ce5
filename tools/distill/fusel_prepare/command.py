"""The command line."""

import argparse
import array
import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from os.path import commonprefix
from pathlib import Path
from typing import IO, TypeVar

from tqdm import tqdm

from . import __doc__ as summary
from . import formats
from .files import replacing, require_token_file_or_none
from .hub import copy_model, fetch
from .text import read_text, tokenize
from .tokenizer import Tokenizer

T = TypeVar("T")


def parse_flags() -> argparse.Namespace:
    def path(text: str) -> Path:
        if not text:
            raise argparse.ArgumentTypeError("the value is empty")
        return Path(text)

    parser = argparse.ArgumentParser(description=summary)
    add = parser.add_argument
    add("--model", type=path, required=True, help="a folder, or a name on huggingface.co")
    add("--save-model", type=path, metavar="DIR", help="gets a copy of the model")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--data", type=path, metavar="FILE", help="JSON Lines or Parquet, a document a record")
    either("--text", type=path, metavar="FILE", help="one plain text")
    add("--encoding", help="default: UTF-8, or UTF-16 by its byte-order mark")
    add("--out", type=path, metavar="FILE", help="the token file")
    add("--held-out", type=path, metavar="FILE", help="gets the last tenth instead")
    add("--count-all", action="store_true", help="count every token, the prompts' too")
    add(
        "--show",
        type=int,
        nargs="?",
        const=3,
        default=0,
        metavar="N",
        help="print the first N documents (3 without N), with the tokens that count in brackets",
    )
    args = parser.parse_args()
    source = args.data or args.text
    if (args.count_all or args.show) and not args.data:
        parser.error("--count-all and --show need --data")
    if args.show < 0:
        parser.error("--show cannot be negative")
    if bool(source) != bool(args.out or args.show) or (args.held_out and not args.out):
        parser.error("--data or --text goes with --out, and --held-out needs them")
    args.outputs = [path for path in (args.out, args.held_out) if path]
    if source and len({path.resolve() for path in (source, *args.outputs)}) <= len(args.outputs):
        parser.error("the input, --out and --held-out must be different files")
    return args


def model_folder(args: argparse.Namespace) -> Path:
    folder: Path = args.model if args.model.is_dir() else fetch(str(args.model))
    if args.save_model:
        copy_model(folder, args.save_model)
        folder = args.save_model
    print(f"model: {folder}")
    return folder


def started(items: Iterator[T]) -> Iterator[T]:
    """Reads the first item now, so that a wrong file shows before a model is fetched."""
    return itertools.chain(list(itertools.islice(items, 1)), items)


def with_progress(items: Iterable[T], unit: str) -> Iterator[T]:
    interval = 0.2 if sys.stderr.isatty() else 10
    yield from tqdm(items, unit=f" {unit}", delay=2, mininterval=interval)


def write_parts(
    outputs: list[Path], count: int, held: int, write: Callable[[IO[bytes], range], str]
) -> None:
    """`write` says what it wrote. Neither file is renamed before both are written."""
    kept = count - (held if len(outputs) > 1 else 0)
    lines = []
    with ExitStack() as written:
        for output, numbers in zip(outputs, (range(kept), range(kept, count)), strict=False):
            file = written.enter_context(replacing(output))
            lines.append(f"{output}: {write(file, numbers)}")
            file.flush()
    print("\n".join(lines))


def prepare_text(args: argparse.Namespace) -> None:
    pieces = started(read_text(args.text, args.encoding))
    tokenizer = Tokenizer(model_folder(args), str(args.model))
    with tempfile.TemporaryFile(dir=args.out.resolve().parent) as spool:
        for ids in tokenize(tokenizer.backend, pieces):
            spool.write(array.array("I", ids))

        def write(file: IO[bytes], numbers: range) -> str:
            notes = {"bos_id": tokenizer.bos_id} if tokenizer.prefix else {}
            return formats.write_stream(file, spool, numbers, tokenizer, notes)

        count = spool.tell() // 4
        write_parts(args.outputs, count, count // 10, write)


def prepare_data(args: argparse.Namespace) -> None:
    # These two take seconds to import, and --text does without their packages.
    from .documents import Document, Encoder
    from .records import BadRecord, read_records

    records = started(read_records(args.data, args.encoding))
    tokenizer = Tokenizer(model_folder(args), str(args.model))
    encoder = Encoder(tokenizer)

    def encoded() -> Iterator[formats.Document]:
        for number, (place, record) in enumerate(with_progress(records, "documents")):
            try:
                ids, counted = encoder(record)
            except BadRecord as error:
                raise SystemExit(f"{args.data}: {place}: {error}") from None
            # Nothing predicts a document's first token.
            document = Document(
                ids, [i > 0 and (c or args.count_all) for i, c in enumerate(counted)]
            )
            if number < args.show:
                print(f"--- {place}\n{encoder.marked(document)}")
            shared = len(commonprefix([ids, encoder.prompt]))
            id = json.dumps(record["id"], separators=(",", ":")) if "id" in record else ""
            tail = array.array("i", encoder.prompt[shared:])
            yield formats.Document(
                array.array("i", ids), bytes(document.counted), shared, tail, id.encode()
            )

    if not args.out:
        list(itertools.islice(encoded(), args.show))
        return
    documents = [document for document in encoded() if document.ids]
    stop_ids = [
        ids[i]
        for ids, c, *_ in documents
        for i in range(len(c))
        if c[i : i + 2] in (b"\1", b"\1\0")
    ]
    notes = {
        "stop_ids": json.dumps(
            [*dict.fromkeys(tokenizer.eos_ids + [x for x in stop_ids if x in encoder.added])]
        )
    }
    if all(document.ids[0] == tokenizer.bos_id for document in documents):
        notes["bos_id"] = str(tokenizer.bos_id)

    def write(file: IO[bytes], part: range) -> str:
        return formats.write_documents(file, documents[part.start : part.stop], tokenizer, notes)

    write_parts(args.outputs, len(documents), max(1, len(documents) // 10), write)


def main() -> None:
    args = parse_flags()
    for output in args.outputs:
        require_token_file_or_none(output)
    if args.data:
        prepare_data(args)
    elif args.text:
        prepare_text(args)
    else:
        model_folder(args)
