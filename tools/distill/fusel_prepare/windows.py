"""Tokenizes a long text a window at a time, as a tokenizer needs 200 times its input's memory."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

WINDOW, OVERLAP = 1 << 17, 1 << 12


class Tokens(NamedTuple):
    """`offsets` has where each token starts and ends in the text. Both are lists or arrays."""

    ids: Any
    offsets: Any


class Window(NamedTuple):
    first: int
    text: str
    tokens: Tokens

    def between(self, low: int, high: float) -> Tokens:
        """The tokens that start at `low` or later, and before `high`."""
        part = slice(*np.searchsorted(self.tokens.offsets[:, 0], [low, high]))
        return Tokens(self.tokens.ids[part], self.tokens.offsets[part])


def encode_window(tokenizer: Tokenizer, part: tuple[int, str]) -> Window:
    first, text = part
    found = tokenizer.encode(text, add_special_tokens=False)
    offsets = np.fromiter(itertools.chain.from_iterable(found.offsets), np.int64).reshape(-1, 2)
    return Window(first, text, Tokens(np.array(found.ids, np.int32), offsets + first))


def overlapping(pieces: Iterable[str], size: int, overlap: int) -> Iterator[tuple[int, str]]:
    first, text = 0, ""
    for piece in pieces:
        text += piece
        while len(text) > size:
            yield first, text[:size]
            first, text = first + size - overlap, text[size - overlap :]
    yield first, text


@functools.cache
def longest_token(tokenizer: Tokenizer) -> int:
    return max(map(len, tokenizer.get_vocab()), default=0)


def tokenize(
    tokenizer: Tokenizer, pieces: Iterable[str], map: Callable[..., Iterator[Window]] = map
) -> Iterator[Tokens]:
    """Gives the tokens that the tokenizer would give for the whole text.

    No character is a safe place to cut for every tokenizer, and the tokens near either end of a
    window may be wrong. So windows overlap, and the next one takes over in the middle of the
    overlap only if both have the same tokens there. If they do not, the window grows.
    """
    overlap = max(OVERLAP, 8 * longest_token(tokenizer))
    encode = functools.partial(encode_window, tokenizer)
    windows = map(encode, overlapping(pieces, max(WINDOW, 4 * overlap), overlap))
    last = next(windows)
    text, done = last.text, 0  # The tokens that start before `done` have been given.
    for window in windows:
        if len(text) >= 2 * len(last.text):
            last = encode((last.first, text))
        low, high = window.first + overlap // 4, window.first + overlap * 3 // 4
        ours, theirs = last.between(low, high), window.between(low, high)
        # Within a run of one token, both windows may agree and yet be out of step with its end.
        varied = len(set(ours.ids)) > 1
        agree = np.array_equal(ours.ids, theirs.ids) and np.array_equal(ours[1], theirs[1])
        if len(text) == len(last.text) and varied and agree:
            yield last.between(done, low)
            last, text, done = window, window.text, low
        else:
            text += window.text[overlap:]
    if len(text) > len(last.text):
        last = encode((last.first, text))
    yield last.between(done, np.inf)


def encode(tokenizer: Tokenizer, text: str) -> Tokens:
    if len(text) <= WINDOW:
        found = tokenizer.encode(text, add_special_tokens=False)
        return Tokens(found.ids, found.offsets)
    parts = list(tokenize(tokenizer, (text[i : i + WINDOW] for i in range(0, len(text), WINDOW))))
    ids, offsets = (np.concatenate(column) for column in zip(*parts, strict=True))
    return Tokens(ids.tolist(), offsets)
