"""Times greedy decoding on a GPU: fusel-distill generate, and generate() of transformers.

Each way runs for two numbers of tokens, so that the prompts cancel. Loading is not timed.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from step_workloads import QWEN, random_model


def tokens_per_second(seconds: Callable[[int], float], args: argparse.Namespace) -> float:
    short, long = (
        statistics.median([seconds(8 + more) for _ in range(1 + args.repeats)][1:])
        for more in (0, args.new_tokens)
    )
    return float(args.batch * args.new_tokens / (long - short))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/release/bin/fusel-distill"))
    parser.add_argument("--size", choices=QWEN, default="0.5b", help="of Qwen2.5")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3, help="after one run that warms up")
    args = parser.parse_args()

    model = random_model(QWEN[args.size]).eval()  # It has no stop token.
    prompts = torch.randint(model.config.vocab_size, (args.batch, args.prompt_tokens))
    documents = {
        "tokens": prompts.flatten().int(),
        "counted": torch.zeros(prompts.numel(), dtype=torch.bool),
        "offsets": torch.arange(0, prompts.numel() + 1, args.prompt_tokens),
    }
    ids = prompts.to(model.device)

    def in_transformers(count: int) -> float:
        start = time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count).cpu()
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(f"{folder}/model")
        save_file(documents, f"{folder}/docs", {"format": "fusel-documents", "version": "1"})

        def in_fusel(count: int) -> float:
            flags = "generate --model model --tokens docs --out out --dtype bf16 --temperature 0"
            flags += f" --batch {args.batch} --max-new-tokens {count}"
            command = [args.program.resolve(), *flags.split()]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            if done.returncode != 0:
                raise SystemExit(done.stderr)
            Path(folder, "out").unlink()  # A finished command would not run again.
            rate = re.findall(r"(\d+) tokens a second", done.stderr)[-1]
            return float(args.batch * count / int(rate))

        ways = {"fusel": in_fusel, "transformers": in_transformers}
        print(json.dumps({name: round(tokens_per_second(run, args)) for name, run in ways.items()}))


if __name__ == "__main__":
    main()
