"""Runs fusel-prepare on records, and reads what it wrote without any of its code."""

import itertools
import json
from pathlib import Path
from typing import NamedTuple

from conftest import prepare_here
from models import write_lines
from safetensors import safe_open
from safetensors.numpy import load_file

DATA = "--model m --data data.jsonl --out docs --overwrite"


class Document(NamedTuple):
    ids: list[int]
    counted: list[bool]
    prompt: list[int]
    id: str | int | None

    def runs(self):
        """The ids of each run of counted tokens."""
        groups = itertools.groupby(zip(self.ids, self.counted, strict=True), lambda x: x[1])
        return [[id for id, _ in group] for counts, group in groups if counts]


def read(path="docs"):
    found = load_file(path)

    def parts(name, offsets):
        return [found[name][a:b].tolist() for a, b in itertools.pairwise(found[offsets])]

    return [
        Document(ids, counted, ids[:shared] + tail, json.loads(bytes(id) or "null"))
        for ids, counted, shared, tail, id in zip(
            parts("tokens", "offsets"),
            parts("counted", "offsets"),
            found["prompt_shared"],
            parts("prompt_tokens", "prompt_offsets"),
            parts("record_ids", "record_id_offsets"),
            strict=True,
        )
    ]


def metadata(path="docs"):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def notes(path):
    return json.loads(Path(path).read_bytes()[256:1024].rstrip(b"\0"))


def unpack_tokenizer(path, folder):
    for key, content in load_file(path).items():
        if key.startswith("fusel_file/"):
            target = Path(folder, key.removeprefix("fusel_file/"))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content.tobytes())


def documents(*records, flags=""):
    write_lines("data.jsonl", records)
    prepare_here(f"{DATA} {flags}")
    return read()


def counted_text(tokenizer, document):
    return [tokenizer.decode(run) for run in document.runs()]


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, arguments, id="call00001"):
    return {"type": "function", "id": id, "function": {"name": name, "arguments": arguments}}
