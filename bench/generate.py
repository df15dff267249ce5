"""Times decoding on a GPU: fusel-distill generate, its floor, and transformers at its best.

The floor reads the weights once a step, and each running sequence's keys and values, with the batch
kept full. Weights and prompts are random. Loading is not timed, and reading the prompts is.
"""

import argparse
import json
import re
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


def in_fusel(program: Path, model: Any, row: Row, prompts: Tensor) -> tuple[float, list[int]]:
    documents = {
        "tokens": prompts.flatten().int(),
        "counted": torch.zeros(prompts.numel(), dtype=torch.bool),
        "offsets": torch.arange(0, prompts.numel() + 1, PROMPT),
    }
    flags = "--model model --tokens docs --out out"
    flags += f" --batch {row.batch} --max-new-tokens {row.new_tokens}"
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(f"{folder}/model")
        save_file(documents, f"{folder}/docs", {"format": "fusel-documents", "version": "1"})
        command = [str(program.resolve()), "generate", *flags.split()]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode != 0:
            raise SystemExit(done.stderr)
        lines = Path(folder, "out").read_text().splitlines()
    rate = re.findall(r"(\d+) tokens a second", done.stderr)[-1]
    return float(rate), [len(json.loads(line)["completion"]) for line in lines]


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


def measure(
    program: Path, row: Row, peers: list[Callable[[Any, Row, Tensor], int]]
) -> dict[str, float]:
    torch.manual_seed(0)
    model, vocab = random_model(row.config).eval(), row.config.vocab_size
    make: Any = hf.GenerationConfig
    model.generation_config = make(
        do_sample=True,
        top_k=0,
        top_p=row.top_p,
        max_new_tokens=row.new_tokens,
        eos_token_id=list(range(0, vocab, 300)) if row.uneven else None,
        pad_token_id=0,
    )
    prompts = torch.randint(vocab, (row.prompts, PROMPT))
    rate, lengths = in_fusel(program, model, row, prompts)
    rates = {"fusel": rate, "floor": floor(model, row, lengths)}
    for peer in peers:
        rates[peer.__name__] = per_second(partial(peer, model, row, prompts))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/release/bin/fusel-distill"))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--no-peers", action="store_true", help="leave out transformers")
    args = parser.parse_args()
    for name in args.rows:
        rates = measure(
            args.program,
            ROWS[name],
            [] if args.no_peers else [with_static_cache, batched_continuously],
        )
        times_floor = round(rates["floor"] / rates["fusel"], 2)
        result = {"row": name, "times_floor": times_floor} | {
            way: round(x) for way, x in rates.items()
        }
        print(json.dumps(result), flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
