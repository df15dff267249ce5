"""Tokenizes a text from the tokens of the words that have been seen before.

`tokenizers` spends most of its time on splitting a text into words, and most words recur. A BPE
tokenizer cannot join two characters unless one of its tokens has both. Where none has, a text is
cut before a space, and between a letter and punctuation, and the parts are tokenized alone.
"""

import itertools
import re
from array import array
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, models

MOST_WORDS, LONGEST_WORD = 1 << 18, 64
PUNCTUATION = ',.:;?!()[]{}<=*/_-"\n'
LOCAL_NORMALIZERS = {"Sequence", "NFC", "Prepend", "Replace", "String"}
PROBE = "It's 1234567 o'clock,  e\u0301te\u0301s a\n\n b. \n\t(q) 你好 🙂 12 x_y, It's -- a a a"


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
    """Matches up to the next place where a text can be cut."""
    # Byte-level and SentencePiece vocabularies have their own signs for a space and a newline.
    spaces, signs = "[ Ġ▁]", re.escape(PUNCTUATION)
    may_join = re.compile(f"(?!{spaces}).{spaces}|[a-zA-Z][Ċ{signs}]").search
    # Decoding turns bytes into characters, but may drop spaces, so both spellings are searched.
    texts = [token for token in vocabulary if may_join(token)]
    texts += [tokenizer.decode([vocabulary[token]], False) for token in texts]
    # What follows an added token is tokenized as the start of a text.
    for token in tokenizer.get_added_tokens_decoder().values():
        texts += [token.content, *(token.content[-1] + x for x in " " + PUNCTUATION)]
    joined = "\t".join(set(texts)).replace("Ċ", "\n")

    def joining(pattern: str) -> str:
        found = set(re.findall(pattern, joined))
        # A token may start within a character, which could then be any but ASCII.
        return re.escape("".join(found)) + "\x80-\U0010ffff" * ("\ufffd" in found)

    before_space = r"\s▁" + joining(rf"(\S){spaces}")
    no_cut = [f" (?<=[{before_space}] )", f"[{signs}](?<![a-zA-Z][{signs}])"]
    for sign in map(re.escape, PUNCTUATION):
        if letters := joining(f"([a-zA-Z]){sign}"):
            no_cut.append(f"{sign}(?<=[{letters}]{sign})")
    return re.compile(f"(?s:.)(?:[^ {signs}]++|{'|'.join(no_cut)})*+")


class Rows(dict[str, bytes]):
    """The tokens of each word after `context`, as int32 rows (id, end - last end, end - start)."""

    def __init__(self, tokenizer: Tokenizer, context: str) -> None:
        self.tokenizer, self.context = tokenizer, context

    def __missing__(self, word: str) -> bytes:
        found = self.tokenizer.encode(self.context + word, add_special_tokens=False)
        rows, done = array("i"), len(self.context)
        for id, (start, end) in zip(found.ids, found.offsets, strict=True):
            if start >= len(self.context):
                rows.extend((id, end - done, end - start))
                done = end
            elif end > len(self.context):
                raise KeyError("the tokenizer has joined this word with its context")
        if done != len(self.context + word):
            raise KeyError("the tokenizer has dropped the end of this word")
        if len(self) >= MOST_WORDS:
            self.clear()
        packed = rows.tobytes()
        if len(word) <= LONGEST_WORD:
            self[word] = packed
        return packed


class WordCache:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        vocabulary = tokenizer.get_vocab()
        self.longest_token = max(map(len, vocabulary), default=0)
        self.word = word_pattern(tokenizer, vocabulary)
        # The start of a text may have rules of its own, such as SentencePiece's added space.
        self.first, self.later = Rows(tokenizer, ""), Rows(tokenizer, "q")
        # A tokenizer with rules that reach further than a word is given whole texts.
        steps = set(re.findall(r"(\w+)\(", str(tokenizer.normalizer)))
        looks_around = any(x.single_word for x in tokenizer.get_added_tokens_decoder().values())
        self.is_on = False
        if isinstance(tokenizer.model, models.BPE) and steps <= LOCAL_NORMALIZERS:
            with suppress(KeyError):
                cut, whole = self.encode_by_words(PROBE), encode_whole(tokenizer, PROBE)
                self.is_on = np.array_equal(cut, whole) and not looks_around

    def encode(self, text: str) -> Tokens:
        if self.is_on:
            with suppress(KeyError):
                return self.encode_by_words(text)
        return encode_whole(self.tokenizer, text)

    def encode_by_words(self, text: str) -> Tokens:
        first, *later = self.word.findall(text) or [""]
        rows = b"".join([self.first[first], *map(self.later.__getitem__, later)])
        table = np.frombuffer(rows, np.int32)
        ends = table[1::3].cumsum()
        return Tokens(table[::3], ends - table[2::3], ends)
