"""The command line."""

import argparse
import codecs
import copy
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

from . import __doc__ as summary
from .hub import model_folder
from .jobs import prepare_data, prepare_text
from .outputs import require_token_file_or_none
from .sources import Source

MOST_WEIGHT = 1000


class SourceFlag(argparse.Action):
    """--data starts a source. Its flags follow it, and those before the first are for all."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        source = args.data[-1] if args.data else args.common
        if self.dest == "data":
            args.data = [*args.data, copy.deepcopy(args.common)]
            args.data[-1].name = value
        elif self.dest.endswith("_column"):
            source.columns[self.dest.removesuffix("_column")] = value
        else:
            setattr(source, self.dest, value)


class Once(argparse.Action):
    """argparse would keep the last value, and drop the others without a word."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        if getattr(args, self.dest) is not None:
            parser.error(f"{flag} may be given only once")
        setattr(args, self.dest, value)


def name(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("the value is empty")
    return text


def path(text: str) -> Path:
    return Path(name(text))


def weight(text: str) -> Fraction:
    if not 0 < float(text) <= MOST_WEIGHT:
        raise argparse.ArgumentTypeError(f"it must be above 0, and at most {MOST_WEIGHT}")
    return Fraction(text)


def template(text: str) -> str:
    try:
        return name(path(text).read_text("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_flags(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=summary)

    def file(flag: str, help: str, metavar: str = "FILE", **more: Any) -> None:
        parser.add_argument(flag, action=Once, type=path, metavar=metavar, help=help, **more)

    def switch(flag: str, help: str) -> None:
        parser.add_argument(flag, action="store_true", help=help)

    file("--model", "a folder, or a name on huggingface.co", "MODEL", required=True)
    file("--save-model", "gets a copy of the model", "DIR")
    file("--text", "one plain text")
    file("--out", "the token file")
    file("--held-out", "gets a tenth of the documents, up to 1000, or the last tenth of a text")
    file("--unanswered", "gets a copy of the documents that have nothing to count, for generate")
    switch("--overwrite", "replace token files that other inputs or programs have made")
    add = parser.add_argument
    add(
        "--encoding",
        type=lambda text: codecs.lookup(text).name,
        help="of the input (default: UTF-8, or UTF-16 by its byte-order mark)",
    )
    add("--chat-template", type=template, metavar="FILE", help="Jinja, in place of the model's")
    switch("--count-all", "count every token, the prompts' too")
    switch("--skip-bad", "list the bad records and leave them out, where they would stop the job")
    switch("--keep-unfinished", "keep the completions that generate had to cut")
    add(
        "--show",
        type=int,
        nargs="?",
        const=3,
        default=0,
        metavar="N",
        help="print the first N documents (3 without N), with the tokens that count in brackets",
    )

    group = parser.add_argument_group("records", SourceFlag.__doc__)

    def source(flag: str, metavar: str, help: str, type: Any = name) -> None:
        group.add_argument(flag, action=SourceFlag, type=type, metavar=metavar, help=help)

    source("--data", "SOURCE", "a file, folder, glob or hub data set; repeat it for a mixture")
    source("--weight", "W", "how often each of its documents comes (default: 1)", weight)
    source("--split", "NAME", "of a folder or a hub data set (default: train)")
    source("--subset", "NAME", "of a hub data set")
    for part in ("messages", "prompt", "context", "completion", "system", "text", "id"):
        source(f"--{part}-column", "NAME", f"the column with the {part}")
    parser.set_defaults(data=[], common=Source(""))

    args = parser.parse_args(words)
    if args.data and args.text:
        parser.error("--data and --text do not go together")
    for_records = args.count_all or args.show or args.skip_bad or args.keep_unfinished
    for_records = for_records or args.unanswered
    if not args.data and (for_records or args.chat_template or args.common != Source("")):
        parser.error("--count-all, --show and the other flags for records need --data")
    if args.show < 0:
        parser.error("--show cannot be negative")
    inputs = [args.text] if args.text else [Path(source.name) for source in args.data]
    if bool(inputs) != bool(args.out or args.show) or (args.held_out and not args.out):
        parser.error("--data or --text goes with --out, and --held-out needs them")
    if args.unanswered and not args.out:
        parser.error("--unanswered needs --out")
    args.outputs = [path for path in (args.out, args.held_out, args.unanswered) if path]
    distinct = {path.resolve() for path in args.outputs} - {path.resolve() for path in inputs}
    if len(distinct) < len(args.outputs):
        parser.error("the input, --out, --held-out and --unanswered must be different files")
    return args


def main(words: list[str] | None = None) -> None:
    args = parse_flags(words)
    for output in args.outputs:
        require_token_file_or_none(output)
    with ExitStack() as stack:
        if args.data:
            prepare_data(args, stack)
        elif args.text:
            prepare_text(args, stack)
        else:
            model_folder(args.model, args.save_model)
