"""Tokenizes a long text a window at a time, as a tokenizer needs 200 times its input's memory."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .words import Tokens, WordCache

WINDOW, OVERLAP = 1 << 17, 1 << 12


class Window(NamedTuple):
    first: int
    text: str
    tokens: Tokens

    def between(self, low: int, high: float) -> Tokens:
        """The tokens that start at `low` or later, and before `high`."""
        part = slice(*self.tokens.starts.searchsorted([low, high]))
        return Tokens(*(column[part] for column in self.tokens))


def encode_window(words: WordCache, part: tuple[int, str]) -> Window:
    first, text = part
    ids, starts, ends = words.encode(text)
    return Window(first, text, Tokens(ids, starts + first, ends + first))


def overlapping(pieces: Iterable[str], size: int, overlap: int) -> Iterator[tuple[int, str]]:
    first, text = 0, ""
    for piece in pieces:
        text += piece
        while len(text) > size:
            yield first, text[:size]
            first, text = first + size - overlap, text[size - overlap :]
    yield first, text


def tokenize(
    words: WordCache, pieces: Iterable[str], map: Callable[..., Iterator[Window]] = map
) -> Iterator[Tokens]:
    """Gives the tokens that the tokenizer would give for the whole text.

    No character is a safe place to cut for every tokenizer, and the tokens near either end of a
    window may be wrong. So windows overlap, and the next one takes over in the middle of the
    overlap only if both have the same tokens there. If they do not, the window grows.
    """
    overlap = max(OVERLAP, 8 * words.longest_token)
    encode = functools.partial(encode_window, words)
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
        if len(text) == len(last.text) and varied and np.array_equal(ours, theirs):
            yield last.between(done, low)
            last, text, done = window, window.text, low
        else:
            text += window.text[overlap:]
    if len(text) > len(last.text):
        last = encode((last.first, text))
    yield last.between(done, np.inf)


def encode(words: WordCache, text: str) -> Tokens:
    if len(text) <= WINDOW:
        return words.encode(text)
    parts = list(tokenize(words, (text[i : i + WINDOW] for i in range(0, len(text), WINDOW))))
    return Tokens(*(np.concatenate(column) for column in zip(*parts, strict=True)))
