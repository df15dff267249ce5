"""The work of --text and of --data."""

import argparse
import functools
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from tqdm import tqdm

from .documents import Encoder
from .formats import Document, blocks, hash_of_json, hashed, write_documents, write_stream
from .hub import model_folder
from .layouts import Record, columns_with
from .mixture import Mixture
from .outputs import commit, is_finished, partial_file
from .parallel import parallel_map
from .records import Raw, parse, read_records
from .report import BadRecord, LeftOut, Report
from .sources import Shard, Source, one_file, read_text, shards, temporary_file
from .tokenizer import Tokenizer
from .windows import tokenize

T = TypeVar("T")
BATCH_CHARACTERS, BATCH_RECORDS = 1 << 17, 256
# A path, with its partial file and its recipe.
Output = tuple[Path, IO[bytes], str]


class Batch(NamedTuple):
    source: int
    file: str
    records: list[tuple[str, Raw]]


class Encoded(NamedTuple):
    source: int
    file: str
    results: list[tuple[str, Document | BadRecord | LeftOut]]
    unused: set[str]


def load_tokenizer(args: argparse.Namespace) -> Tokenizer:
    return Tokenizer(model_folder(args.model, args.save_model), str(args.model), args.chat_template)


def started(items: Iterator[T]) -> Iterator[T]:
    """Reads the first item now, so that a wrong file shows before a model is fetched."""
    return itertools.chain(list(itertools.islice(items, 1)), items)


def progress(stack: ExitStack, unit: str) -> Any:
    interval = 0.2 if sys.stderr.isatty() else 10
    return stack.enter_context(tqdm(unit=f" {unit}", delay=5, mininterval=interval))


def hash_of_file(shard: Shard) -> str:
    with open(shard.path, "rb") as file:
        return hashed(blocks(file, 0, shard.path.stat().st_size))


def claim_outputs(
    args: argparse.Namespace, stack: ExitStack, tokenizer: Tokenizer, inputs: Any
) -> list[Output]:
    """There are none if all are finished."""
    model = {name: hashed([content]) for name, content in tokenizer.files.items()}
    settings = [args.encoding, args.count_all, args.skip_bad, args.keep_unfinished]
    recipe = [inputs, model, tokenizer.eos_ids, settings, 1 + bool(args.held_out)]
    outputs = [
        (path, stack.enter_context(partial_file(path)), hash_of_json([recipe, number]))
        for number, path in enumerate((args.out, args.held_out, args.unanswered))
        if path
    ]
    if not args.overwrite and all([is_finished(path, recipe) for path, _, recipe in outputs]):
        for path in args.outputs:
            print(f"{path}: this was made from the same inputs and settings, and is kept")
        return []
    return outputs


def write_outputs(
    outputs: list[Output], write: Callable[..., str], parts: list[Any], notes: dict[str, Any]
) -> None:
    """The parts are in the order of the outputs."""
    lines = [
        f"{path}: {write(file, part, notes | {'recipe': recipe})}"
        for (path, file, recipe), part in zip(outputs, parts, strict=False)
    ]
    commit({path: file for path, file, _ in outputs})
    print("\n".join(lines))


def prepare_text(args: argparse.Namespace, stack: ExitStack) -> None:
    shard = one_file(args.text, stack)
    pieces = started(read_text(shard, args.encoding))
    tokenizer = load_tokenizer(args)
    outputs = claim_outputs(args, stack, tokenizer, hash_of_file(shard))
    if not outputs:
        return
    spool = temporary_file(stack, args.out)
    # Training puts a BOS before every window. One that also ends texts must stay between them.
    notes = {"bos_id": tokenizer.bos_id} if tokenizer.prefix else {}
    dropped = -1 if not notes or tokenizer.bos_id in tokenizer.eos_ids else tokenizer.bos_id
    bar = progress(stack, "tokens")
    for ids, *_ in tokenize(tokenizer.words, pieces, functools.partial(parallel_map, stack)):
        if notes and not spool.tell() and ids[:1].tolist() == [tokenizer.bos_id]:
            ids = ids[1:]
        spool.write(ids[ids != dropped].tobytes())
        bar.update(len(ids))
    count = spool.tell() // 4
    kept = count - (count // 10 if args.held_out else 0)
    write = functools.partial(write_stream, tokenizer, spool)
    write_outputs(outputs, write, [range(kept), range(kept, count)], notes)


def batches(
    sources: list[Source], files: list[Iterable[Shard]], encoding: str | None
) -> Iterator[Batch]:
    for number, source in enumerate(sources):
        known = set(itertools.chain(*columns_with(source.columns).values()))
        for shard in files[number]:
            records, size = [], 0
            for place, raw in read_records(shard, encoding, known):
                records.append((place, raw))
                size += len(str(raw))
                if size >= BATCH_CHARACTERS or len(records) >= BATCH_RECORDS:
                    yield Batch(number, shard.name, records)
                    records, size = [], 0
            if records:
                yield Batch(number, shard.name, records)


def encode_batch(encoder: Encoder, sources: list[Source], batch: Batch) -> Encoded:
    named = sources[batch.source].columns
    columns, encoded = columns_with(named), Encoded(batch.source, batch.file, [], set())
    for place, raw in batch.records:
        result: Document | BadRecord | LeftOut
        try:
            record = Record(parse(raw), columns)
            for part, name in named.items():
                if not record.has_column(part):
                    raise BadRecord(f"it has no column {name!r}, which --{part}-column names")
            result = encoder(record)
            encoded.unused.update(record.unused)
        except (BadRecord, LeftOut) as error:
            result = error.with_traceback(None)
        except RecursionError:
            result = BadRecord("it is nested past Python's limits")
        except UnicodeEncodeError:
            result = BadRecord("its text has half of a surrogate pair")
        encoded.results.append((place, result))
    return encoded


def documents_of(batch: Encoded, report: Report) -> Iterator[tuple[str, Document]]:
    report.unused |= batch.unused
    for place, result in batch.results:
        if isinstance(result, BadRecord):
            report.add_bad(batch.file, place, result)
        elif isinstance(result, LeftOut):
            report.left_out[str(result)] += 1
        else:
            report.uncounted += 1 not in result.counted
            yield place, result


def prepare_data(args: argparse.Namespace, stack: ExitStack) -> None:
    sources: list[Source] = args.data
    # A data set is downloaded whole only if it is to be written.
    files: list[Iterable[Shard]] = [shards(source, stack) for source in sources]
    if args.out:
        # A glob may match what an earlier run of this command has written.
        own = {path.resolve() for path in args.outputs}
        files = [[shard for shard in each if shard.path.resolve() not in own] for each in files]
    pending = started(batches(sources, files, args.encoding))
    tokenizer = load_tokenizer(args)
    encoder = Encoder(tokenizer, args.count_all, args.keep_unfinished)
    encode = functools.partial(encode_batch, encoder, sources)

    outputs = []
    if args.out:
        inputs = [
            [str(source.weight), source.columns, list(map(hash_of_file, each))]
            for source, each in zip(sources, files, strict=True)
        ]
        outputs = claim_outputs(args, stack, tokenizer, inputs)
    if not outputs and not args.show:
        return
    spool = temporary_file(stack, args.out)
    mixture, report = Mixture(spool, [source.weight for source in sources]), Report()
    bar, to_show = progress(stack, "records"), args.show
    for batch in parallel_map(stack, encode, pending) if outputs else map(encode, pending):
        # With nothing to write, the records after the last one shown are not judged.
        found = list(itertools.islice(documents_of(batch, report), None if outputs else to_show))
        for place, document in found[:to_show]:
            print(f"--- {place}\n{encoder.marked(document)}")
            to_show -= 1
        mixture.add(batch.source, [document for _, document in found])
        bar.update(len(batch.results))
        if not outputs and not to_show:
            break

    report.tell(args.skip_bad)
    if not outputs:
        return

    for source, size in zip(sources, mixture.sizes, strict=True):
        if not size:
            raise SystemExit(f"{source.name}: it gives no documents")
        if len(sources) > 1:
            print(f"{source.name}: {size} documents, with a weight of {float(source.weight):g}")
    notes = {"stop_ids": json.dumps(encoder.stop_ids)}
    if mixture.first_ids == {tokenizer.bos_id}:
        notes["bos_id"] = str(tokenizer.bos_id)
    held = mixture.held_out_hashes() if args.held_out else set()
    write = functools.partial(write_documents, tokenizer)
    parts = [mixture.training(held), *([mixture.held_out(held)] if args.held_out else [])]
    parts.append(document for document in mixture.training(set()) if 1 not in document.counted)
    write_outputs(outputs, write, parts, notes)
