"""From prompts in a token file to answers as text: `fusel ask` and `fusel decode`."""

import argparse
import io
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from safetensors import safe_open

from fusel_prepare.command import main as prepare
from fusel_prepare.hub import fetch
from fusel_prepare.tokenizer import Tokenizer

from .programs import output_of


def prompts_in(path: Path) -> Iterator[tuple[dict[str, Any], bool]]:
    """Each document's prompt as a record for fusel-prepare, and whether any of its tokens count."""
    opened: Any = safe_open
    with opened(path, "numpy") as file:
        tokens, counted, rest, ids = (
            file.get_tensor(name) for name in ("tokens", "counted", "prompt_tokens", "record_ids")
        )
        starts, rest_starts, id_starts = (
            file.get_tensor(f"{name}offsets") for name in ("", "prompt_", "record_id_")
        )
        shared = file.get_tensor("prompt_shared")
    for i, length in enumerate(shared):
        prompt = tokens[starts[i] : starts[i] + length].tolist()
        record = {"prompt": prompt + rest[rest_starts[i] : rest_starts[i + 1]].tolist()}
        if own := ids[id_starts[i] : id_starts[i + 1]].tobytes():
            record["id"] = json.loads(own)
        yield record, bool(counted[starts[i] : starts[i + 1]].any())


def decoded(model: Path, path: Path, with_special_tokens: bool) -> Iterator[dict[str, Any]]:
    """The lines of `generate`, with text in place of ids. The stop token is left out."""
    backend = Tokenizer(model, str(model)).backend
    with open(path, "rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                answer = record["completion"][: -1 if record.get("finished") else None]
                prompt, answer = (
                    backend.decode(ids, skip_special_tokens=not with_special_tokens)
                    for ids in (record["prompt"], answer)
                )
            except (ValueError, LookupError, TypeError, OverflowError):
                raise SystemExit(f"{path}: line {number} is not one of generate's") from None
            kept = {key: record[key] for key in ("id", "finished") if key in record}
            yield kept | {"prompt": prompt, "completion": answer}


def folder_of(model: str) -> Path:
    return Path(model) if Path(model).is_dir() else fetch(model)


def decode(words: list[str]) -> None:
    parser = argparse.ArgumentParser("fusel decode", description="Prints a JSON line for each.")
    parser.add_argument("model", help="a folder or a name on the hub, for its tokenizer")
    parser.add_argument("answers", type=Path, help="the --out of fusel-distill generate")
    args = parser.parse_args(words)
    for record in decoded(folder_of(args.model), args.answers, with_special_tokens=True):
        print(json.dumps(record, ensure_ascii=False))


def answer(model: Path, messages: list[dict[str, str]], flags: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        chat, docs, out = (Path(folder, name) for name in ("question.jsonl", "docs", "out"))
        chat.write_text(json.dumps({"messages": messages}))
        with redirect_stdout(io.StringIO()):
            prepare([f"--model={model}", f"--data={chat}", f"--out={docs}"])
        output_of("generate", ["--model", model, "--tokens", docs, "--out", out, *flags])
        record = next(decoded(model, out, with_special_tokens=False))
    if not record["finished"]:
        print("fusel: this answer was cut at --max-new-tokens", file=sys.stderr)
    return str(record["completion"])


def ask(words: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "fusel ask",
        description="Prints a model's answer. Without a question, it reads one from each line.",
        epilog="Flags of fusel-distill generate pass through, after the question.",
        allow_abbrev=False,
    )
    parser.add_argument("model", help="a folder, or a name on the hub")
    parser.add_argument("question", nargs="?")
    parser.add_argument("--system", help="the system message")
    args, flags = parser.parse_known_args(words)
    model = folder_of(args.model)
    messages = [{"role": "system", "content": args.system}] if args.system else []

    def typed() -> Iterator[str]:
        while True:
            try:
                yield input("> " if sys.stdin.isatty() else "")
            except EOFError:
                return

    for question in filter(str.strip, typed()) if args.question is None else [args.question]:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer(model, messages, flags)})
        print(messages[-1]["content"], flush=True)
