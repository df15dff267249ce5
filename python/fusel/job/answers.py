"""From prompts in a token file to answers as text: `fusel ask` and `fusel decode`."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open

from fusel_prepare.documents import Encoder
from fusel_prepare.formats import write_documents
from fusel_prepare.hub import located
from fusel_prepare.layouts import Record, columns_with
from fusel_prepare.report import BadRecord
from fusel_prepare.tokenizer import Tokenizer, read_config

from .programs import output_of

#: With any of these, `ask` leaves the temperature to `generate`.
OF_SAMPLING = ("--temperature", "--top-k", "--top-p", "--min-p", "--seed", "--config")


def tensors_in(path: Path, *names: str) -> list[Any]:
    opened: Any = safe_open
    with opened(path, "numpy") as file:
        return [file.get_tensor(name) for name in names]


def prompts_in(path: Path) -> Iterator[list[int]]:
    """The ids of each document's prompt, if it has one."""
    tokens, starts, shared = tensors_in(path, "tokens", "offsets", "prompt_shared")
    rest, rest_starts = tensors_in(path, "prompt_tokens", "prompt_offsets")
    for i, length in enumerate(shared):
        prompt = tokens[starts[i] : starts[i] + length].tolist()
        if prompt := prompt + rest[rest_starts[i] : rest_starts[i + 1]].tolist():
            yield prompt


def load_tokenizer(model: Path) -> Tokenizer:
    return Tokenizer(model, str(model))


def decoded(
    tokenizer: Tokenizer, path: Path, with_special_tokens: bool
) -> Iterator[dict[str, Any]]:
    """The lines of `generate`, with text in place of ids. The stop token is left out."""
    with open(path, "rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                answer = record["completion"][: -1 if record.get("finished") else None]
                prompt, answer = (
                    tokenizer.backend.decode(ids, skip_special_tokens=not with_special_tokens)
                    for ids in (record["prompt"], answer)
                )
            except (ValueError, LookupError, TypeError, OverflowError):
                raise SystemExit(f"{path}: line {number} is not one of generate's") from None
            kept = {key: record[key] for key in ("id", "finished") if key in record}
            yield kept | {"prompt": prompt, "completion": answer}


def decode(words: list[str]) -> None:
    summary = "Prints the answers of fusel-distill generate as JSON Lines, with text for ids."
    parser = argparse.ArgumentParser("fusel decode", description=summary)
    parser.add_argument("model", help="a folder or a name on the hub, for its tokenizer")
    parser.add_argument("answers", type=Path, help="the --out of fusel-distill generate")
    args = parser.parse_args(words)
    tokenizer = load_tokenizer(located(args.model))
    for record in decoded(tokenizer, args.answers, with_special_tokens=True):
        print(json.dumps(record, ensure_ascii=False))


def answer(model: Path, encoder: Encoder, messages: list[dict[str, str]], flags: list[str]) -> str:
    try:
        question = encoder(Record({"messages": messages}, columns_with({})))
    except BadRecord as error:
        raise SystemExit(f"fusel ask: this conversation is refused: {error.cause}") from None
    with tempfile.TemporaryDirectory() as folder:
        docs, out = Path(folder, "question"), Path(folder, "answer")
        with open(docs, "wb") as file:
            notes = {"stop_ids": json.dumps(encoder.stop_ids)}
            write_documents(encoder.tokenizer, file, [question], notes)
        output_of("generate", ["--model", model, "--tokens", docs, "--out", out, *flags])
        record = next(decoded(encoder.tokenizer, out, with_special_tokens=False))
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
    parser.add_argument("question", nargs="?", help="the user's message")
    parser.add_argument("--system", help="the system message")
    args, flags = parser.parse_known_args(words)
    model = located(args.model)
    encoder = Encoder(load_tokenizer(model), count_all=False, keep_unfinished=False)
    if not encoder.tokenizer.templates:
        raise SystemExit(f"{args.model}: this model has no chat template, so it takes no questions")
    # As in `transformers`, a model samples only if its config or the user asks for that.
    samples = read_config(model / "generation_config.json").get("do_sample")
    if not samples and not any(word.startswith(OF_SAMPLING) for word in flags):
        flags.append("--temperature=0")
    messages = [{"role": "system", "content": args.system}] if args.system else []

    def typed() -> Iterator[str]:
        while True:
            try:
                yield input("> " if sys.stdin.isatty() else "")
            except EOFError:
                return

    for question in filter(str.strip, typed()) if args.question is None else [args.question]:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer(model, encoder, messages, flags)})
        print(messages[-1]["content"], flush=True)
