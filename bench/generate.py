"""Times greedy decoding on a GPU: fusel-distill generate, and generate() of transformers.

Each way runs twice, for different numbers of tokens, so that loading and the prompts cancel.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from step_peers import milliseconds
from step_workloads import QWEN, random_model


def tokens_per_second(run: Callable[[int], object], args: argparse.Namespace) -> float:
    short, long = (milliseconds(partial(run, 8 + more), 1, 3) for more in (0, args.new_tokens))
    return float(1000 * args.batch * args.new_tokens / (long - short))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/release/bin/fusel-distill"))
    parser.add_argument("--size", choices=QWEN, default="0.5b", help="of Qwen2.5")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=256)
    args = parser.parse_args()

    model = random_model(QWEN[args.size]).eval()  # It has no stop token.
    prompts = torch.randint(model.config.vocab_size, (args.batch, args.prompt_tokens))
    documents = {
        "tokens": prompts.flatten().int(),
        "counted": torch.zeros(prompts.numel(), dtype=torch.bool),
        "offsets": torch.arange(0, prompts.numel() + 1, args.prompt_tokens),
    }
    ids = prompts.to(model.device)

    def in_transformers(count: int) -> object:
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count).cpu()

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(f"{folder}/model")
        save_file(documents, f"{folder}/docs", {"format": "fusel-documents", "version": "1"})

        def in_fusel(count: int) -> object:
            flags = "generate --model model --tokens docs --out out --dtype bf16 --temperature 0"
            flags += f" --batch {args.batch} --max-new-tokens {count}"
            command = [args.program.resolve(), *flags.split()]
            return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        ways = {"fusel": in_fusel, "transformers": in_transformers}
        print(json.dumps({name: round(tokens_per_second(run, args)) for name, run in ways.items()}))


if __name__ == "__main__":
    main()
