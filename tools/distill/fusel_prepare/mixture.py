"""Which documents are held out, and how often each of the others comes."""

import math
import pickle
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from typing import IO

import xxhash

from .formats import Document

MOST_HELD_OUT = 1000


def prompt_hash(document: Document) -> int:
    """A plain text has no prompt, and goes by all of its tokens."""
    prompt = document.ids[: document.prompt_shared] + document.prompt_tail
    return int(xxhash.xxh3_64_intdigest((prompt or document.ids).tobytes()))


class Mixture:
    """Keeps the documents of all sources in a temporary file."""

    def __init__(self, spool: IO[bytes], weights: list[Fraction]) -> None:
        self.spool, self.weights = spool, weights
        self.sizes = [0] * len(weights)
        self.first_ids: set[int] = set()
        # Only the lowest hashes can be held out, so only those up to the bound are counted.
        self.lowest: Counter[int] = Counter()
        self.bound = 1 << 64

    def add(self, source: int, documents: list[Document]) -> None:
        hashes = list(map(prompt_hash, documents))
        pickle.dump((source, hashes, documents), self.spool)
        self.sizes[source] += len(documents)
        self.first_ids.update(document.ids[0] for document in documents)
        self.lowest.update(hash for hash in hashes if hash <= self.bound)
        if len(self.lowest) > 2 * MOST_HELD_OUT:
            self.lowest = Counter(dict(sorted(self.lowest.items())[:MOST_HELD_OUT]))
            self.bound = max(self.lowest)

    def held_out_hashes(self) -> set[int]:
        """Those of a tenth of the documents. All that share a prompt go to the same side."""
        if len(self.lowest) < 2:
            raise SystemExit("--held-out needs at least two different prompts")
        room, held = min(max(1, sum(self.sizes) // 10), MOST_HELD_OUT), set()
        lowest = sorted(self.lowest.items())[:MOST_HELD_OUT]
        for hash, count in lowest:
            if count <= room:
                held.add(hash)
                room -= count
        return held or {min(lowest, key=lambda group: group[1])[0]}

    def stored(self) -> Iterator[tuple[int, int, Document]]:
        end = self.spool.seek(0, 2)
        self.spool.seek(0)
        while self.spool.tell() < end:
            source, hashes, documents = pickle.load(self.spool)
            yield from ((source, *pair) for pair in zip(hashes, documents, strict=True))

    def held_out(self, held: set[int]) -> Iterator[Document]:
        return (document for _, hash, document in self.stored() if hash in held)

    def training(self, held: set[int]) -> Iterator[Document]:
        """A weight's fraction picks evenly spaced documents, so a sorted source keeps its range."""
        seen, given = [0] * len(self.weights), [0] * len(self.weights)
        ratios = [weight.as_integer_ratio() for weight in self.weights]
        for source, hash, document in self.stored():
            if hash not in held:
                seen[source] += 1
                due = math.ceil(seen[source] * ratios[source][0] / ratios[source][1])
                yield from [document] * (due - given[source])
                given[source] = due
