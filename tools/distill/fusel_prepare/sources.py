"""From what --data names to files, and from a file to its bytes or its text."""

import bz2
import codecs
import glob
import gzip
import io
import lzma
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow

DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow"}
# These are what `datasets` keeps beside the records.
NOT_DATA = re.compile(r"(state|dataset_(infos?|dict))\.json|cache-\w+\.arrow")
OTHER_SPLITS = {"test", "testing", "eval", "evaluation", "validation", "valid", "val", "dev"}


@dataclass
class Source:
    """One --data, and the flags that go with it."""

    name: str
    weight: Fraction = Fraction(1)
    split: str | None = None
    subset: str | None = None
    columns: dict[str, str] = field(default_factory=dict)


class Shard(NamedTuple):
    name: str
    path: Path


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def require_content(path: Path) -> None:
    if path.is_file():
        with open(path, "rb") as file:
            if file.read(32).startswith(b"version https://git-lfs"):
                raise SystemExit(f"{path}: this is a Git LFS pointer; run: git lfs pull")


def is_data(path: Path) -> bool:
    return bool(DATA_SUFFIXES & {suffix.lower() for suffix in path.suffixes})


def temporary_file(stack: ExitStack, beside: Path | None = None) -> IO[bytes]:
    """It has no name, so even a kill leaves nothing of it."""
    return stack.enter_context(tempfile.TemporaryFile(dir=beside and beside.resolve().parent))


def one_file(path: Path, stack: ExitStack) -> Shard:
    """A pipe is copied, since an input is hashed before it is read."""
    if path.is_file():
        return Shard(str(path), path)
    copy = temporary_file(stack)
    with open(path, "rb") as pipe:
        shutil.copyfileobj(pipe, copy)
    copy.flush()
    return Shard(str(path), Path(f"/proc/self/fd/{copy.fileno()}"))


def folder_files(folder: Path, split: str) -> Iterator[Path]:
    """`datasets` would drop, without a word, the shards of a second format or of no split."""
    for path in sorted(folder.rglob("*")):
        inner = path.relative_to(folder)
        hidden = any(part.startswith((".", "__")) for part in inner.parts)
        if is_data(path) and not (path.is_dir() or hidden or NOT_DATA.fullmatch(path.name)):
            words = re.findall("[a-z]+", str(inner).lower())
            named = re.search(rf"(?<![a-z]){re.escape(split)}(?![a-z])", str(inner), re.IGNORECASE)
            if named or (split == "train" and OTHER_SPLITS.isdisjoint(words)):
                yield path
            else:
                print(f"{path} is left out, as it is not of the split {split}")


def data_set_shards(source: Source, split: str) -> Iterator[Shard]:
    """A data set's card says which files make each subset and split."""
    import datasets

    try:
        splits = datasets.load_dataset_builder(source.name, source.subset).config.data_files
        if split not in splits:
            raise SystemExit(f"{source.name}: pass --split, with one of: {', '.join(splits)}")
        for url in splits[split]:
            yield Shard(url, Path(datasets.DownloadManager().download(url)))
    except Exception as error:  # The hub's client raises many kinds, which vary by version.
        if subsets := re.search(r"(?i)available(?: configs)?: (\[.*\])", str(error)):
            raise SystemExit(f"{source.name}: pass --subset, with one of {subsets[1]}") from None
        raise SystemExit(
            f"{source.name}: this is no file, and does not load as a data set: {first_line(error)}"
        ) from None


def shards(source: Source, stack: ExitStack) -> Iterator[Shard]:
    """What exists under that very name comes first, so no character in a name is special."""
    path, split = Path(source.name), source.split or "train"
    card = path / "README.md"
    if card.is_file():
        is_data_set = b"\nconfigs:" in card.read_bytes()
    else:
        is_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.name)
        is_data_set = bool(is_name) and not path.exists() and not is_data(path)
    if is_data_set:
        yield from data_set_shards(source, split)
        return
    if source.subset or (source.split and not path.is_dir()):
        raise SystemExit(f"{path}: this has no {'subsets' if source.subset else 'splits'}")
    if path.is_dir():
        paths = list(folder_files(path, split))
    elif path.exists():
        paths = [path]
    else:
        matches = map(Path, sorted(glob.glob(source.name, recursive=True)))
        paths = [match for match in matches if not match.is_dir()]
    if not paths:
        cause = f"it has no data of the split {split}" if path.is_dir() else "there is no such file"
        raise SystemExit(f"{path}: {cause}")
    yield from (one_file(each, stack) for each in paths)


def unzip(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not re.match("__MACOSX/|.*/$", name)]
    if len(names) != 1:
        raise ValueError(f"this archive holds {len(names)} files; unpack it")
    return archive.open(names[0])


DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"PK\3\4": unzip,
    b"\x28\xb5\x2f\xfd": lambda file: pyarrow.CompressedInputStream(file, "zstd"),
    b"\x04\x22\x4d\x18": lambda file: pyarrow.CompressedInputStream(file, "lz4"),
}


@contextmanager
def open_bytes(shard: Shard) -> Iterator[io.BufferedReader]:
    """Whatever goes wrong while the file is read ends the command, and names the file."""
    require_content(shard.path)
    with open(shard.path, "rb") as file:
        try:
            start = file.peek(8)
            found = [x for magic, x in DECOMPRESSORS.items() if start.startswith(magic)]
            yield io.BufferedReader(found[0](file)) if found else file
        except Exception as error:  # Arrow and the decompressors raise many kinds.
            raise SystemExit(f"{shard.name}: {first_line(error)}") from None


def encoding_of(file: io.BufferedReader, given: str | None) -> str:
    wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return given or ("utf-16" if wide else "utf-8")


def read_text(shard: Shard, encoding: str | None) -> Iterator[str]:
    """Gives a plain text in pieces, with Unix line endings and without a byte-order mark."""
    with open_bytes(shard) as file:
        decoder = codecs.getincrementaldecoder(encoding_of(file, encoding))()
        lines = io.IncrementalNewlineDecoder(decoder, translate=True)
        done, blank = 0, True
        while True:
            data = file.read(1 << 17)
            try:
                text = lines.decode(data, final=not data)
            except UnicodeDecodeError as error:
                at = done + len(data) - len(error.object) + error.start
                raise ValueError(
                    f"byte {at} is not {error.encoding}; if this is text, pass --encoding"
                ) from None
            if "\0" in text:
                raise ValueError("it has zero bytes; if this is text, pass --encoding")
            if done == 0:
                text = text.removeprefix("\ufeff")
                if "".join(text[:200].split()).startswith(('{"', '[{"')):
                    print(
                        f"warning: {shard.name} looks like JSON or JSON Lines, but --text takes it "
                        "as plain text, with its braces and keys; --data reads its records",
                        file=sys.stderr,
                    )
            blank = blank and not text.strip()
            yield text
            if not data:
                break
            done += len(data)
        if blank:
            raise ValueError("the text is empty")
