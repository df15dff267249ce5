"""Tokenizes a text from the tokens of the words that have been seen before.

`tokenizers` spends most of its time on splitting a text into words, and most words recur. A BPE
tokenizer cannot join a character with the space or newline after it unless one of its tokens has
the two. At every other such place a text can be cut, and its parts tokenized on their own.
"""

import itertools
import re
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, models

MOST_WORDS, LONGEST_WORD = 1 << 18, 64
PROBE = "It's 1234567 o'clock,  e\u0301 \u0301 a\n\n b. \n\t(c) 你好 🙂 12 x_y, It's -- a a a  "


class Tokens(NamedTuple):
    """Arrays of the tokens' ids, and of where each starts and ends in the text."""

    ids: Any
    starts: Any
    ends: Any


def encode_whole(tokenizer: Tokenizer, text: str) -> Tokens:
    found = tokenizer.encode(text, add_special_tokens=False)
    offsets = np.fromiter(itertools.chain.from_iterable(found.offsets), np.int64)
    return Tokens(np.array(found.ids, np.int32), offsets[::2], offsets[1::2])


def word_pattern(tokenizer: Tokenizer, vocabulary: dict[str, int]) -> re.Pattern[str]:
    """A word is white space and what follows it, up to the next place where a text can be cut."""
    # Byte-level and SentencePiece vocabularies have their own signs for white space.
    may_join = re.compile(r"[^Ġ▁ ][Ġ▁ ]|[^Ċ\n][Ċ\n]").search
    texts = [tokenizer.decode([id], False) for token, id in vocabulary.items() if may_join(token)]
    for token in tokenizer.get_added_tokens_decoder().values():
        texts += [token.content + space * token.rstrip for space in " \n"]
    joins = []
    for space in " \n":
        before = {x for text in texts for x in re.findall(rf"(\S){space}", text)}
        # A token may start within a character, which could then be any but ASCII.
        others = "\x80-\U0010ffff" if "\ufffd" in before else ""
        joins.append(rf"(?<=[\s▁{re.escape(''.join(before))}{others}]){space}")
    return re.compile(rf"(?s:.)[^ \n]*+(?:(?:{'|'.join(joins)})[^ \n]*+)*+")


class WordCache:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        vocabulary = tokenizer.get_vocab()
        self.longest_token = max(map(len, vocabulary), default=0)
        self.word = word_pattern(tokenizer, vocabulary)
        # A word's tokens, as rows of (id, end - the end before, end - start).
        self.rows: dict[str, bytes] = {}
        # A tokenizer with rules that reach further than a word is given whole texts.
        self.is_on = isinstance(tokenizer.model, models.BPE)
        cut, whole = self.encode(PROBE * 3), encode_whole(tokenizer, PROBE * 3)
        self.is_on &= np.array_equal(cut, whole)

    def encode(self, text: str) -> Tokens:
        words = self.word.findall(text) if self.is_on else []
        if len(words) < 3:
            return encode_whole(self.tokenizer, text)
        if len(self.rows) > MOST_WORDS:
            self.rows.clear()
        # Either end of a text may have rules of its own, so those two words are never kept.
        first, *inner, last = words
        new = list(set(inner).difference(self.rows))
        ids, starts, ends = encode_whole(self.tokenizer, "".join([first, *new, last]))
        edges = np.fromiter(itertools.accumulate(map(len, new), initial=len(first)), np.int64)
        counts = starts.searchsorted(edges)
        if not counts[0] or (ends[counts - 1] != edges).any():
            return encode_whole(self.tokenizer, text)  # It has dropped the end of a word.

        table = np.empty((len(ids), 3), np.int32)
        table[:, 0], table[:, 1], table[:, 2] = ids, ends, ends - starts
        table[1:, 1] -= ends[:-1]
        packed, bounds = table.tobytes(), [0, *(12 * counts).tolist(), None]
        head, *rows, tail = [packed[a:b] for a, b in itertools.pairwise(bounds)]
        self.rows.update(zip(new, rows, strict=True))
        joined = b"".join([head, *map(self.rows.__getitem__, inner), tail])
        for word in new:
            if len(word) > LONGEST_WORD:
                del self.rows[word]
        table = np.frombuffer(joined, np.int32).reshape(-1, 3)
        ends = table[:, 1].cumsum()
        return Tokens(table[:, 0], ends - table[:, 2], ends)
