"""Times decoding on a GPU: fusel-distill generate, its floor, and transformers at its best.

The floor reads the weights once a step, and each running sequence's keys and values, with the batch
kept full. Weights and prompts are random. Reading the prompts is timed, and starting up is not: the
peers are run twice, and the time of a batch of two-token answers is taken off ours.
"""

import argparse
import itertools
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import save_file
from step_workloads import QWEN, QWEN3, random_model
from torch import Tensor
from train_step import run_steps

PROMPT = 128


@dataclass
class Row:
    config: Any
    batch: int
    prompts: int
    new_tokens: int
    top_p: float = 1
    uneven: bool = False  #: One id in 300 is then a stop token.


ROWS = {
    "single": Row(QWEN3["0.6b"], 1, 1, 768),
    "64": Row(QWEN3["0.6b"], 64, 64, 512),
    "256": Row(QWEN3["0.6b"], 256, 256, 512),
    "top-p": Row(QWEN3["0.6b"], 256, 256, 512, top_p=0.9),
    "uneven": Row(QWEN3["0.6b"], 256, 1024, 1024, uneven=True),
    "4b": Row(QWEN3["4b"], 256, 256, 512),
    "qwen2.5": Row(QWEN["0.5b"], 64, 64, 256),
}


def per_second(count_things: Callable[[], int]) -> float:
    """The first call compiles and warms up."""
    count_things()
    start = time.perf_counter()
    return count_things() / (time.perf_counter() - start)


def floor(model: Any, row: Row, lengths: list[int]) -> float:
    data, c = torch.ones(1 << 28, device=model.device), model.config
    reads = per_second(lambda: int(sum(data.sum() for _ in range(20)) > 0) * 20)
    head_dim = getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads
    of_token = 4 * c.num_hidden_layers * c.num_key_value_heads * head_dim
    steps = max(max(lengths), sum(lengths) / row.batch)
    read = 2 * model.num_parameters() * steps + of_token * sum(
        n * (PROMPT + n / 2) for n in lengths
    )
    return float(sum(lengths) * reads * data.nbytes / read)


def write_documents(path: Path, prompts: Tensor, answers: list[int]) -> None:
    """Each prompt is followed by that many tokens that count."""
    parts = [
        torch.cat([p, p[torch.arange(n) % PROMPT]]) for p, n in zip(prompts, answers, strict=True)
    ]
    tensors = {
        "tokens": torch.cat(parts).int(),
        "counted": torch.cat([torch.arange(len(part)) >= PROMPT for part in parts]),
        "offsets": torch.tensor([0, *map(len, parts)]).cumsum(0),
    }
    save_file(tensors, path, {"format": "fusel-documents", "version": "1"})


def in_fusel(program: Path, model: Any, row: Row, prompts: Tensor) -> tuple[float, list[int]]:
    def generate(count: int, new_tokens: int) -> tuple[float, list[int]]:
        Path(folder, "out").unlink(missing_ok=True)
        write_documents(Path(folder, "docs"), prompts[:count], [0] * count)
        flags = "--model model --tokens docs --out out"
        flags += f" --batch {row.batch} --max-new-tokens {new_tokens}"
        command = [str(program.resolve()), "generate", *flags.split()]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode != 0:
            raise SystemExit(done.stderr)
        lines = Path(folder, "out").read_text().splitlines()
        lengths = [len(json.loads(line)["completion"]) for line in lines]
        return sum(lengths) / float(re.findall(r"(\d+) tokens a second", done.stderr)[-1]), lengths

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(f"{folder}/model")
        start_up = min(generate(row.batch, 2)[0] for _ in range(2))
        seconds, lengths = generate(row.prompts, row.new_tokens)
    return sum(lengths) / (seconds - start_up), lengths


def with_static_cache(model: Any, row: Row, prompts: Tensor) -> int:
    """On a GPU, generate() then compiles its step, with CUDA graphs."""
    stops, count = torch.tensor(model.generation_config.eos_token_id or []).long(), 0
    for ids in prompts.to(model.device).split(row.batch):
        found = model.generate(
            ids, attention_mask=torch.ones_like(ids), cache_implementation="static"
        )
        ended = torch.isin(found[:, PROMPT:].cpu(), stops).long()
        count += int((ended.cumsum(1) == ended).sum())
    return count


def batched_continuously(model: Any, row: Row, prompts: Tensor) -> int:
    """It chooses its own batch."""
    found = model.generate_batch(prompts.tolist(), progress_bar=False)
    return sum(len(answer.generated_tokens) for answer in found.values())


PEERS = {"static": with_static_cache, "continuous": batched_continuously}


def model_for(row: Row) -> Any:
    torch.manual_seed(0)
    model = random_model(row.config).eval()
    make: Any = hf.GenerationConfig
    model.generation_config = make(
        do_sample=True,
        top_k=0,
        top_p=row.top_p,
        max_new_tokens=row.new_tokens,
        eos_token_id=list(range(0, row.config.vocab_size, 300)) if row.uneven else None,
        pad_token_id=0,
    )
    return model


def measure(program: Path, row: Row, peers: list[str]) -> dict[str, float]:
    """Tokens a second."""
    model = model_for(row)
    prompts = torch.randint(row.config.vocab_size, (row.prompts, PROMPT))
    rate, lengths = in_fusel(program, model, row, prompts)
    rates = {"fusel": rate, "floor": floor(model, row, lengths)}
    for peer in peers:
        rates[peer] = per_second(partial(PEERS[peer], model, row, prompts))
    return rates | {"times_floor": rates["floor"] / rate}


def on_policy_step(programs: list[Path]) -> dict[str, float]:
    """Milliseconds for Qwen3-4B to teach 0.6B on 64 of its answers, and on as many fixed ones."""
    row = Row(QWEN3["0.6b"], 64, 1024, 1024, uneven=True)
    student, teacher = model_for(row), model_for(Row(QWEN3["4b"], 0, 0, 1, uneven=True))
    prompts = torch.randint(row.config.vocab_size, (row.prompts, PROMPT))
    lengths = torch.empty(row.prompts).geometric_(1 / 300).clamp(max=row.new_tokens).int().tolist()
    floors = [sum(part) / floor(student, row, part) for part in (lengths[:64], lengths[64:128])]
    times = {"decoding_floor": 1000 * statistics.fmean(floors)}
    flags = "train --student student --teacher teacher --dtype bf16 --lr 1e-7"
    flags += f" --divergence reverse_kl --seq-len {PROMPT + row.new_tokens}"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        student.save_pretrained(folder / "student")
        teacher.save_pretrained(folder / "teacher")
        del student, teacher
        torch.cuda.empty_cache()
        write_documents(folder / "prompts", prompts, [0] * row.prompts)
        write_documents(folder / "fixed", prompts, lengths)

        def step(program: Path, more: str) -> float:
            log = run_steps([str(program.resolve()), *f"{flags} {more}".split()], folder, 6)
            ends = [record["seconds"] for record in log]
            return float(1000 * statistics.median(b - a for a, b in itertools.pairwise(ends)))

        times["fixed"] = step(programs[0], "--tokens fixed --batch 24")
        for program in programs:
            # Without --recompute, 64 answers of the greatest length would not fit 80 GB.
            own = "--tokens prompts --on-policy 1 --batch 64 --recompute"
            own += f" --max-new-tokens {row.new_tokens}"
            times[str(program)] = step(program, own)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/release/bin/fusel-distill"))
    rows = [*ROWS, "on-policy"]
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--beside", type=Path, nargs="+", default=[], help="builds for on-policy")
    args = parser.parse_args()
    for name in args.rows:
        if name in ROWS:
            found = measure(args.program, ROWS[name], args.peers)
        else:
            found = on_policy_step([args.program, *args.beside])
        print(
            json.dumps({"row": name} | {key: round(x, 2) for key, x in found.items()}), flush=True
        )
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
