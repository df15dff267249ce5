"""Fetches a Hugging Face model, and tokenizes a text with its tokenizer, for fusel-distill."""

import argparse
import array
import codecs
import struct
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer

MODEL_FILES = ["*.json", "model*.safetensors", "merges.txt", "chat_template.jinja"]
PIECE_CHARACTERS = 1 << 20


def model_folder(model: str, save_to: Path | None) -> Path:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                model, allow_patterns=MODEL_FILES, ignore_patterns="*/*", local_dir=save_to
            )
        )
    except Exception as error:  # the hub's client has many kinds, by version
        cause = str(error).splitlines()[0]
        raise SystemExit(f"{model}: this is no folder, and could not be fetched: {cause}") from None


def read_text(path: Path, encoding: str | None) -> str:
    """With Unix line endings, and without a byte-order mark."""
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode(encoding or ("utf-16" if wide else "utf-8"))
    except UnicodeDecodeError as error:
        raise SystemExit(
            f"{path}: byte {error.start} is not {error.encoding}; if this is text, pass --encoding"
        ) from None
    if "\0" in text:
        raise SystemExit(f"{path}: it has zero bytes; if this is text, pass --encoding")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise SystemExit(f"{path}: the text is empty")
    return text


def pieces(text: str) -> Iterator[str]:
    """A tokenizer needs many times its input's memory, so a long text is cut between words."""
    start = 0
    while start < len(text):
        end = text.find(" ", start + PIECE_CHARACTERS)
        while end > 0 and text[end - 1].isspace():
            end = text.find(" ", end + 1)
        end = len(text) if end < 0 else end
        yield text[start:end]
        start = end


def write_tokens(path: Path, tokens: "array.array[int]") -> None:
    """In llm.c's format."""
    wide = max(tokens, default=0) >= 1 << 16
    header = struct.pack("<3i", *((20240801, 7) if wide else (20240520, 1)), len(tokens))
    path.write_bytes(
        header.ljust(1024, b"\0") + array.array("I" if wide else "H", tokens).tobytes()
    )
    print(f"{path}: {len(tokens)} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a folder, or a name on huggingface.co")
    parser.add_argument("--save-model", type=Path, metavar="DIR", help="default: the hub's cache")
    parser.add_argument("--text", type=Path, metavar="FILE")
    parser.add_argument("--encoding", help="default: UTF-8, or UTF-16 by its byte-order mark")
    parser.add_argument("--out", type=Path, metavar="FILE", help="the token file")
    parser.add_argument("--held-out", type=Path, metavar="FILE", help="gets the last tenth instead")
    args = parser.parse_args()
    if bool(args.text) != bool(args.out):
        parser.error("--text and --out go together")
    files = [path.resolve() for path in (args.text, args.out, args.held_out) if path]
    if len(set(files)) < len(files):
        parser.error("--text, --out and --held-out must be different files")

    text = read_text(args.text, args.encoding) if args.text else ""
    folder = model_folder(args.model, args.save_model)
    print(f"model: {folder}")
    if not text:
        return
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise SystemExit(f"{folder / 'tokenizer.json'}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokens = array.array("I")
    for piece in pieces(text):
        tokens.extend(tokenizer.encode(piece, add_special_tokens=False).ids)
    kept = len(tokens) - (len(tokens) // 10 if args.held_out else 0)
    write_tokens(args.out, tokens[:kept])
    if args.held_out:
        write_tokens(args.held_out, tokens[kept:])


if __name__ == "__main__":
    try:
        main()
    except (OSError, LookupError) as error:
        raise SystemExit(str(error)) from None
