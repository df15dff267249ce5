"""Times fusel-prepare beside `datasets.map` with `apply_chat_template`, on the same cores.

Both are whole commands, from a JSON Lines file of conversations to tokens on the disk. Unless
you give your own, they are made of the lines of Python's standard library.
"""

import argparse
import itertools
import json
import os
import random
import re
import resource
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PEER = """
import sys, datasets, transformers
model, data, cache, cores = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(model)
rows = datasets.load_dataset("json", data_files=data, split="train", cache_dir=cache)
rows = rows.map(
    lambda rows: {"ids": tokenizer.apply_chat_template(rows["messages"])["input_ids"]},
    batched=True, remove_columns="messages", num_proc=int(cores) if int(cores) > 1 else None,
)
print(sum(len(chunk.values) for chunk in rows.data["ids"].chunks), "tokens")
"""


def lines_of_text() -> Iterator[str]:
    """This does not repeat, and has more rare words than prose, so it is the harder case."""
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted(library.rglob("*.py")):
        if not {"site-packages", "dist-packages", "encodings"} & set(path.parts):
            yield from filter(None, map(str.strip, path.read_text("utf-8", "ignore").splitlines()))


def write_conversations(path: Path, count: int, lines_per_answer: int) -> None:
    lines, draw = itertools.cycle(lines_of_text()), random.Random(0)
    with open(path, "w") as file:
        for _ in range(count):
            messages = [
                {"role": role, "content": "\n".join(itertools.islice(lines, length))}
                for _ in range(draw.randint(1, 3))
                for role, length in (("user", 2), ("assistant", lines_per_answer))
            ]
            print(json.dumps({"messages": messages}), file=file)


def measure(command: list[str | Path]) -> tuple[float, float, int]:
    """The seconds on the clock and on the cores, and the number of tokens."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        raise SystemExit(done.stderr)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return wall, cpu, int(re.findall(r"(\d+) tokens", done.stdout)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, help='your own JSON Lines, with "messages"')
    parser.add_argument("--records", type=int, default=20000)
    parser.add_argument("--lines", type=int, default=16, help="in each answer")
    parser.add_argument("--repeats", type=int, default=3, help="the fastest is reported")
    args = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    results: dict[str, list[tuple[float, float, int]]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        data = args.data or Path(scratch, "data.jsonl")
        if not args.data:
            write_conversations(data, args.records, args.lines)
        ours: list[str | Path] = [ROOT / "tools/distill/prepare.py", "--model", args.model]
        for repeat in range(args.repeats):
            commands: dict[str, list[str | Path]] = {
                "fusel-prepare": [*ours, "--data", data, "--out", f"{scratch}/{repeat}.docs"],
                "datasets.map": ["-c", PEER, args.model, data, f"{scratch}/{repeat}", str(cores)],
            }
            for name, command in commands.items():
                results.setdefault(name, []).append(measure(command))
    print(f"{args.model}, {cores} cores")
    for name, runs in results.items():
        wall, cpu, tokens = min(runs)
        print(
            f"{name:14} {tokens} tokens in {wall:.1f} s: {tokens / wall:,.0f} a second, "
            f"and {tokens / cpu:,.0f} a second of CPU time"
        )


if __name__ == "__main__":
    main()
