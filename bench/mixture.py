"""Times the forward pass of a mixture of experts on a GPU, in fusel and in `transformers`.

Weights and tokens are random, and the head is left out. `transformers` has its grouped GEMMs.
"""

import argparse
import subprocess
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from train_step import cudnn_first, milliseconds

SIZES: dict[str, dict[str, Any]] = {
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "head_dim": 128,
        "norm_topk_prob": True,
    },
    "qwen3.5-35b-a3b": {"model_type": "qwen3_5_moe_text"},
}


def in_transformers(config: Any, batch: int, length: int) -> None:
    create: Any = hf.AutoModelForCausalLM.from_config
    with torch.device("cuda"):
        model = create(config, dtype=torch.bfloat16, experts_implementation="grouped_mm").model
        tokens = torch.randint(config.vocab_size, (batch, length))
    torch._dynamo.config.recompile_limit = 64
    for way in ("eager", "compiled"):
        with torch.no_grad(), cudnn_first():
            ms = milliseconds(lambda: model(tokens, use_cache=False), 2, 7)
        print(f"{way:10} {ms:8.1f} ms {torch.cuda.max_memory_allocated() >> 20:7} MiB", flush=True)
        for layer in model.layers:
            layer.compile(dynamic=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default="build/release/bin/fusel-forward")
    parser.add_argument("--model", choices=SIZES, default="qwen3-30b-a3b")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=2048)
    args = parser.parse_args()

    config = hf.AutoConfig.for_model(**SIZES[args.model])
    command = [args.program, config.to_json_string(), str(args.batch), str(args.length)]
    ms, mib = subprocess.check_output(command, text=True).split()
    print(f"{'fusel':10} {float(ms):8.1f} ms {mib:>7} MiB", flush=True)
    in_transformers(config, args.batch, args.length)


if __name__ == "__main__":
    main()
