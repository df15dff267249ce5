"""One plain text, as one stream of tokens."""

import bisect
import codecs
import io
import sys
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer

# A tokenizer needs some hundred times its input's memory, so it sees a window at a time.
WINDOW, OVERLAP = 1 << 17, 1 << 12


def encoding_of(start: bytes, given: str | None) -> str:
    wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return given or ("utf-16" if wide else "utf-8")


def read_text(path: Path, encoding: str | None) -> Iterator[str]:
    """Gives the text in pieces, with Unix line endings and without a byte-order mark."""
    with open(path, "rb") as file:
        data = file.read(WINDOW)
        decoder = codecs.getincrementaldecoder(encoding_of(data, encoding))()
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
            "with its braces and keys; --data reads its records",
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
