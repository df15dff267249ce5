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
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from results import read_lines
from safetensors.torch import save_file
from step_workloads import STANDARD, WORKLOADS, Workload, random_model
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations import hub_kernels

OUR_KERNEL = re.compile(
    r"run_\w+<\w+, fusel::kernels::(?:ForEach<.*?)?(\w+)[ <>]|(\w+)[<(](?!anon)"
)


def write_cache(folder: Path, work: Workload) -> None:
    """As docs/formats.md describes it."""
    tokens, ids, logprobs = work.draw()
    tensors = {
        "offsets": work.offsets(),
        "tokens": tokens.flatten().int(),
        "ids": ids.flatten(0, 1).int(),
        "logprobs": logprobs.flatten(0, 1),
    }
    metadata = {
        "format": "fusel-teacher-cache",
        "version": 1,
        "vocab_size": work.student.vocab_size,
        "temperature": 1,
        "alignment": "next_token",
        "shard": 0,
        "last": "true",
        **({"documents": "true"} if work.packed else {}),
    }
    folder.mkdir()
    save_file(tensors, folder / "shard-00000.safetensors", {k: str(v) for k, v in metadata.items()})


def write_inputs(work: Workload, folder: Path) -> list[str]:
    """Returns the flags that name them."""
    work.student.to_json_file(folder / "student.json")
    flags = ["--student", "student.json", "--dtype", "bf16", "--batch", str(work.batch)]
    flags += ["--seq-len", str(work.length), "--accumulate", str(work.accumulate)]
    if not work.teacher and not work.labels_only:
        write_cache(folder / "cache", work)
        return [*flags, "--cache", "cache"]
    work.draw()[0].flatten()[: work.batch * work.length + 1].int().numpy().tofile(folder / "tokens")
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
        while process.poll() is None:
            if log.exists() and log.read_text().count("\n") >= count:
                break
            time.sleep(0.02)
        process.kill()
        said = process.communicate()[1]
    if not log.exists() or len(records := read_lines(log)) < count or "cuDNN" in said:
        raise SystemExit(said)
    return records[:count]


def by_kernel(path: Path) -> dict[str, float]:
    """The milliseconds of the last whole step. Overlap counts for the earlier kernel."""
    lines = [line.split(" ", 2) for line in path.read_text().splitlines()[:-1]]
    kernels = sorted((int(end), int(start), name) for start, end, name in lines)
    updates = ["AdamWUpdate" in name for _, _, name in kernels]
    ends = [i for i, pair in enumerate(itertools.pairwise(updates)) if pair == (True, False)]
    times: Counter[str] = Counter()
    for (before, _, _), (end, start, name) in itertools.pairwise(kernels[ends[-2] : ends[-1] + 1]):
        ours = OUR_KERNEL.search(name) if "fusel::" in name else None
        library = "cuDNN" if "cudnn" in name else "CUB" if "cub::" in name else "cuBLAS"
        times[ours[1] or ours[2] if ours else library] += end - max(start, before)
        times["between kernels"] += max(0, start - before)
    return {name: round(ns / 1e6, 2) for name, ns in times.most_common()}


def pauses(command: list[str], folder: Path, step_ms: float) -> dict[str, float]:
    """A whole run of about 40 s, with a save in the middle, and an evaluation each quarter."""
    quarter = round(10_000 / step_ms)
    flags = f"--steps {4 * quarter} --save-every {2 * quarter + quarter // 2} --out whole"
    held_out = ["--eval-cache", "cache"] if "--cache" in command else ["--eval-tokens", "tokens"]
    began = time.perf_counter()
    subprocess.run(
        [*command, *flags.split(), *held_out], cwd=folder, check=True, capture_output=True
    )
    wall = time.perf_counter() - began
    ends = [record["seconds"] for record in read_lines(folder / "whole/log.jsonl")]
    lost = [b - a - step_ms / 1000 for a, b in itertools.pairwise(ends)]
    return {
        "wall_s": wall,
        "steps_s": 4 * quarter * step_ms / 1000,
        "save_pause_s": lost[2 * quarter + quarter // 2],
        "longest_pause_s": max(lost[1:]),
        "all_pauses_s": sum(lost[1:]),
    }


def in_fusel(work: Workload, args: argparse.Namespace) -> dict[str, Any]:
    results: dict[str, Any] = {}
    program = args.program.resolve()
    with tempfile.TemporaryDirectory() as name:
        folder, count = Path(name), args.warm_ups + args.steps
        command = [str(program), "train", *write_inputs(work, folder)]
        torch.cuda.empty_cache()
        for flags in args.flags or [""]:
            log = run_steps([*command, *shlex.split(flags)], folder, count)
            ends = [record["seconds"] for record in log[args.warm_ups - 1 :]]
            ms = 1000 * statistics.median(b - a for a, b in itertools.pairwise(ends))
            results[f"fusel {flags}".strip()] = {
                "ms": ms,
                "mib": log[-1]["peak_bytes"] / 2**20,
                "tokens": statistics.fmean(record["tokens"] for record in log),
            }
        first = next(iter(results.values()))
        if args.saves:
            first["saves"] = pauses(command, folder, first["ms"])
        if args.profile:
            library, times = program.with_name("libfusel-kernel-times.so"), folder / "times"
            profiler = {"CUDA_INJECTION64_PATH": str(library), "FUSEL_KERNEL_TIMES": str(times)}
            run_steps([*command, *shlex.split(flags)], folder, count + 3, **profiler)
            [*results.values()][-1]["kernels"] = by_kernel(times)
    return results


def cudnn_first() -> Any:
    return sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True)


def milliseconds(step: Callable[[], object], warm_ups: int, steps: int) -> float:
    """The median wall-clock time. As fusel-distill does, it waits for the GPU once a step."""
    times = []
    for _ in range(warm_ups + steps):
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[warm_ups:])


def top_k_kl(hidden: Tensor, weight: Tensor, ids: Tensor, log_p: Tensor) -> Tensor:
    logits = F.linear(hidden, weight).float()
    log_q = logits.gather(-1, ids) - logits.logsumexp(-1, keepdim=True)
    p, q = ((1 - x.exp().sum(-1)).clamp_min(1e-9) for x in (log_p, log_q))
    return ((log_p.exp() * (log_p - log_q)).sum(-1) + p * (p / q).log()).mean()


def heads_kl(hidden: Tensor, weight: Tensor, *teacher: Tensor) -> Tensor:
    log_q = F.linear(hidden, weight).float().log_softmax(-1)
    log_p = F.linear(*teacher).float().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1).mean()


def pytorch_step(work: Workload, with_fusel: bool) -> Callable[[], None]:
    """`transformers` with each layer compiled, and the loss too unless it is ours."""
    torch.compiler.reset()
    torch._dynamo.config.recompile_limit = 64
    # Before PyTorch 2.14, compiling counts as exporting, for which transformers drops its kernels.
    vars(hub_kernels)["is_torchdynamo_exporting"] = lambda: False
    student = random_model(work.student)
    teacher = random_model(work.teacher).requires_grad_(False) if work.teacher else None
    for layer in [*student.model.layers, *(teacher.model.layers if teacher else [])]:
        layer.compile(dynamic=False)
    weights = list(student.parameters())
    masters = [weight.detach().float() for weight in weights]
    wide_grads = [torch.zeros_like(master) for master in masters]
    for master, grad in zip(masters, wide_grads, strict=True):
        master.grad = grad
    optimizer = torch.optim.AdamW(masters, lr=1e-4, fused=True)
    tokens, ids, logprobs = (x[:, :-1].contiguous().cuda() for x in work.draw())
    compiled_loss: Any = torch.compile(heads_kl if teacher else top_k_kl, dynamic=False)

    def head(model: Any) -> tuple[Tensor, Tensor]:
        return model.model(tokens, use_cache=False).last_hidden_state, model.lm_head.weight

    def loss() -> Any:
        target = head(teacher) if teacher else (ids, logprobs)
        if not with_fusel:
            return compiled_loss(*head(student), *target)
        from fusel.torch import Head, TopK, distill

        return distill(Head(*head(student)), Head(*target) if teacher else TopK(*target)).value

    def step() -> None:
        with cudnn_first():
            loss().backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        with torch.no_grad():
            torch._foreach_copy_(wide_grads, [weight.grad for weight in weights])
            optimizer.step()
            torch._foreach_copy_(weights, masters)
        student.zero_grad()

    return step


def floor_step(work: Workload) -> Callable[[], None]:
    """Only the packed GEMMs, cuDNN's attention, and 28 bytes of traffic for each weight."""
    rows = work.batch * work.length
    jobs: list[Callable[[], object]] = []

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    def gemms(inputs: int, outputs: int, learns: bool) -> Callable[[], object]:
        x, weight, g = draw(rows, inputs), draw(outputs, inputs), draw(rows, outputs)
        return lambda: (x @ weight.T, learns and (g @ weight, g.T @ x))

    def attention(
        heads: int, kv_heads: int, head_dim: int, learns: bool, window: int
    ) -> Callable[[], object]:
        """A window counts as rows of twice its length, which have as many scores."""
        length = min(work.length, 2 * window)
        g, q, k, v = (
            draw(rows // length, length, count, head_dim).transpose(1, 2).requires_grad_(learns)
            for count in (heads, heads, kv_heads, kv_heads)
        )

        def run() -> object:
            with cudnn_first():
                y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            return learns and torch.autograd.grad(y, (q, k, v), g)

        return run

    for model in filter(None, (work.teacher, work.student)):
        learns = model is work.student
        hidden, inner, heads = model.hidden_size, model.intermediate_size, model.num_attention_heads
        kv_heads, head_dim = model.num_key_value_heads, getattr(model, "head_dim", hidden // heads)
        shapes = [
            (hidden, (heads + 2 * kv_heads) * head_dim),
            (heads * head_dim, hidden),
            (hidden, 2 * inner),
            (inner, hidden),
        ]
        windowed = getattr(model, "layer_types", []).count("sliding_attention")
        counts = {work.length: model.num_hidden_layers - windowed}
        if windowed:
            counts[model.sliding_window] = windowed
        for window, count in counts.items():
            jobs += [attention(heads, kv_heads, head_dim, learns, window)] * count
        jobs += [gemms(*shape, learns) for shape in shapes] * model.num_hidden_layers
        jobs.append(gemms(hidden, model.vocab_size, learns))
        if learns:
            in_layers = model.num_hidden_layers * sum(a * b for a, b in shapes)
            weight_count = in_layers + hidden * model.vocab_size
    source, target = torch.zeros(2, 14 * weight_count, device="cuda", dtype=torch.uint8)

    def step() -> None:
        for job in jobs:
            job()
        target.copy_(source)

    return step


def measure(work: Workload, way: str, args: argparse.Namespace) -> dict[str, Any]:
    if way == "fusel":
        return in_fusel(work, args)
    if work.labels_only or work.packed:
        return {}
    if way == "floor":
        if "linear_attention" in getattr(work.student, "layer_types", []):
            return {}  # No library call stands for its recurrence.
        return {way: {"ms": milliseconds(floor_step(work), args.warm_ups, args.steps)}}
    ms = milliseconds(pytorch_step(work, with_fusel=way == "mixed"), args.warm_ups, args.steps)
    return {way: {"ms": ms, "mib": torch.cuda.max_memory_allocated() / 2**20}}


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
    parser.add_argument("--profile", action="store_true", help="time fusel's last run by kernel")
    parser.add_argument("--saves", action="store_true", help="also time a run that saves")
    parser.add_argument("--warm-ups", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    if min(args.warm_ups, args.steps) < 1:
        parser.error("--warm-ups and --steps must be at least 1")

    device = torch.cuda.get_device_name()
    report: dict[str, Any] = {"device": device, "torch": torch.__version__, "steps": {}}
    print(device, "with PyTorch", torch.__version__)
    for name, way in itertools.product(args.workloads, args.ways):
        work = WORKLOADS[name]
        for who, result in measure(work, way, args).items():
            report["steps"].setdefault(name, {})[who] = result
            rate = 1000 * result.get("tokens", work.batch * work.length) / result["ms"]
            memory = f"{result['mib']:7.0f} MiB" if "mib" in result else ""
            speed = f"{result['ms']:8.1f} ms {rate:8.0f} tokens/s"
            print(f"{name:18} {who:22} {speed} {memory}", flush=True)
            for figures in filter(None, map(result.get, ["kernels", "saves"])):
                print("   ", ", ".join(f"{x} {n:.2f}" for x, n in figures.items() if n >= 0.05))
        gc.collect()
        torch.cuda.empty_cache()
        if args.json:
            args.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
