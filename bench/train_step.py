"""Times whole distillation steps on a GPU: fusel-distill, PyTorch at its best, and the floor.

Every way has bf16 weights with f32 masters, AdamW and clipping.
"""

import argparse
import gc
import itertools
import json
import os
import re
import shlex
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from results import read_lines
from safetensors.torch import save_file
from step_peers import floor_step, milliseconds, pytorch_step
from step_workloads import STANDARD, WORKLOADS, Workload, random_model
from torch import Tensor


def write_cache(folder: Path, tokens: Tensor, ids: Tensor, logprobs: Tensor, vocab: int) -> None:
    """As docs/formats.md describes it."""
    tensors = {
        "offsets": torch.arange(0, tokens.numel() + 1, tokens.shape[1]),
        "tokens": tokens.flatten().int(),
        "ids": ids.flatten(0, 1).int(),
        "logprobs": logprobs.flatten(0, 1),
    }
    metadata = {
        "format": "fusel-teacher-cache",
        "version": 1,
        "vocab_size": vocab,
        "temperature": 1,
        "alignment": "next_token",
        "shard": 0,
        "last": "true",
    }
    folder.mkdir()
    save_file(tensors, folder / "shard-00000.safetensors", {k: str(v) for k, v in metadata.items()})


def write_inputs(work: Workload, folder: Path) -> list[str]:
    """Returns the flags that name them."""
    tokens, ids, logprobs = work.draw()
    work.student.to_json_file(folder / "student.json")
    flags = ["--student", "student.json", "--dtype", "bf16", "--batch", str(work.batch)]
    flags += ["--seq-len", str(work.length), "--accumulate", str(work.accumulate)]
    if not work.teacher and not work.labels_only:
        write_cache(folder / "cache", tokens, ids, logprobs, work.student.vocab_size)
        return [*flags, "--cache", "cache"]
    tokens.flatten()[: work.batch * work.length + 1].int().numpy().tofile(folder / "tokens")
    flags += ["--tokens", "tokens", "--token-bits", "32"]
    if work.teacher:
        random_model(work.teacher).save_pretrained(folder / "teacher")
        flags += ["--teacher", "teacher"]
    return flags


def run_steps(command: list[str], folder: Path, count: int, **environment: str) -> list[Any]:
    """Returns the log of the first steps. The run is then killed, which spares its checkpoint."""
    out = Path(tempfile.mkdtemp(dir=folder))
    log = out / "log.jsonl"
    command = [*command, "--out", str(out), "--steps", "10000", "--save-every", "10000"]
    with subprocess.Popen(
        command, cwd=folder, env=os.environ | environment, stderr=subprocess.PIPE, text=True
    ) as process:
        while process.poll() is None and not (
            log.exists() and log.read_text().count("\n") >= count
        ):
            time.sleep(0.02)
        process.kill()
        said = process.communicate()[1]
    if not log.exists() or len(records := read_lines(log)) < count or "cuDNN" in said:
        raise SystemExit(said)
    return list(records[:count])


def by_kernel(path: Path) -> dict[str, float]:
    """The milliseconds of the last whole step. Overlap counts for the earlier kernel."""
    lines = [line.split(" ", 2) for line in path.read_text().splitlines()[:-1]]
    kernels = sorted((int(end), int(start), name) for start, end, name in lines)
    updates = ["AdamWUpdate" in name for _, _, name in kernels]
    ends = [i for i, pair in enumerate(itertools.pairwise(updates)) if pair == (True, False)]
    times: Counter[str] = Counter()
    for (before, _, _), (end, start, name) in itertools.pairwise(kernels[ends[-2] : ends[-1] + 1]):
        ours = re.search(
            r"run_\w+<\w+, fusel::kernels::(?:ForEach<.*?)?(\w+) ?>|(\w+)[<(](?!anon)", name
        )
        library = "cuDNN" if "cudnn" in name else "CUB" if "cub::" in name else "cuBLAS"
        times[ours[1] or ours[2] if ours and "fusel::" in name else library] += end - max(
            start, before
        )
        times["between kernels"] += max(0, start - before)
    return {name: round(ns / 1e6, 2) for name, ns in times.most_common()}


def in_fusel(work: Workload, args: argparse.Namespace) -> dict[str, Any]:
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as name:
        folder, count = Path(name), args.warm_ups + args.steps
        command = [str(args.program.resolve()), "train", *write_inputs(work, folder)]
        torch.cuda.empty_cache()
        for flags in args.flags or [""]:
            log = run_steps([*command, *shlex.split(flags)], folder, count)
            ends = [record["seconds"] for record in log[args.warm_ups - 1 :]]
            ms = 1000 * statistics.median(b - a for a, b in itertools.pairwise(ends))
            results[f"fusel {flags}".strip()] = {"ms": ms, "mib": log[-1]["peak_bytes"] / 2**20}
        if args.profile:
            library = str(args.program.resolve().with_name("libfusel-kernel-times.so"))
            times = folder / "times"
            run_steps(
                command,
                folder,
                count + 3,
                CUDA_INJECTION64_PATH=library,
                FUSEL_KERNEL_TIMES=str(times),
            )
            next(iter(results.values()))["kernels"] = by_kernel(times)
    return results


def measure(work: Workload, way: str, args: argparse.Namespace) -> dict[str, Any]:
    if way == "fusel":
        return in_fusel(work, args)
    if work.labels_only:
        return {}
    step = floor_step(work) if way == "floor" else pytorch_step(work, with_fusel=way == "mixed")
    ms = milliseconds(step, args.warm_ups, args.steps)
    return {
        way: {"ms": ms}
        | ({} if way == "floor" else {"mib": torch.cuda.max_memory_allocated() / 2**20})
    }


def main() -> None:
    ways = ["floor", "fusel", "compiled", "mixed"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default="build/release/bin/fusel-distill")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(STANDARD))
    parser.add_argument(
        "--ways", nargs="+", choices=ways, default=ways, help="mixed is compiled with our loss"
    )
    parser.add_argument(
        "--flags", action="append", help="a run of fusel, as in --flags=--recompute"
    )
    parser.add_argument("--profile", action="store_true", help="also time fusel's step by kernel")
    parser.add_argument("--warm-ups", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    if min(args.warm_ups, args.steps) < 1:
        parser.error("--warm-ups and --steps must be at least 1")

    report: dict[str, Any] = {
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "steps": {},
    }
    print(report["device"], "with PyTorch", report["torch"])
    for name, way in itertools.product(args.workloads, args.ways):
        work = WORKLOADS[name]
        for who, result in measure(work, way, args).items():
            report["steps"].setdefault(name, {})[who] = result
            rate = 1000 * work.batch * work.length * work.accumulate / result["ms"]
            memory = f"{result['mib']:7.0f} MiB" if "mib" in result else ""
            print(
                f"{name:18} {who:22} {result['ms']:8.1f} ms {rate:8.0f} tokens/s {memory}",
                flush=True,
            )
            if "kernels" in result:
                print(
                    "   ", ", ".join(f"{kernel} {ms}" for kernel, ms in result["kernels"].items())
                )
        gc.collect()
        torch.cuda.empty_cache()
        if args.json:
            args.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
