"""One plain text, read in pieces."""

import codecs
import io
import sys
from collections.abc import Iterator

from .sources import Shard, encoding_of, open_bytes


def read_text(shard: Shard, encoding: str | None) -> Iterator[str]:
    """Gives the text with Unix line endings, and without a byte-order mark."""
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
                warn_of_json(shard.name, text)
            blank = blank and not text.strip()
            yield text
            if not data:
                break
            done += len(data)
        if blank:
            raise ValueError("the text is empty")


def warn_of_json(name: str, start: str) -> None:
    if "".join(start[:200].split()).startswith(('{"', '[{"')):
        print(
            f"warning: {name} looks like JSON or JSON Lines, but --text takes it as plain text, "
            "with its braces and keys; --data reads its records",
            file=sys.stderr,
        )
