"""Times a whole top-k distillation step in fusel-distill, and in PyTorch with transformers."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from peers import top_k_loss
from results import read_lines
from safetensors.torch import save_file
from torch import Tensor

WARM_UPS = 5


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


def in_fusel(args: argparse.Namespace, folder: Path, method: str) -> dict[str, float]:
    flags = {
        "student": folder / "student",
        "cache": folder / "cache",
        "out": folder / method,
        "method": method,
        "dtype": args.dtype,
        "device": args.device,
        "batch": args.batch,
        "seq-len": args.seq_len,
        "steps": WARM_UPS + args.steps,
    }
    command = [args.program, "train", *(f"--{name}={value}" for name, value in flags.items())]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    log = read_lines(folder / method / "log.jsonl")
    times = [1000 * record["tokens"] / record["tokens_per_second"] for record in log[WARM_UPS:]]
    return {
        "ms": statistics.median(times),
        "mib": log[-1]["peak_bytes"] / 2**20,
        "first_loss": log[0]["loss"],
    }


def in_pytorch(
    args: argparse.Namespace, folder: Path, batch: list[Tensor], compiled: bool
) -> dict[str, float]:
    """With f32 weights under autocast, which matches fusel's master weights."""
    gpu = args.device == "cuda"
    model = (
        transformers.AutoModelForCausalLM.from_pretrained(folder / "student")
        .to(args.device)
        .train()
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-4, fused=True)

    def loss_of(tokens: Tensor, ids: Tensor, logprobs: Tensor) -> Any:
        with torch.autocast(args.device, torch.bfloat16, enabled=args.dtype == "bf16"):
            logits = model(tokens, use_cache=False).logits
        return top_k_loss(logits, ids, logprobs, "bucket")

    forward = torch.compile(loss_of) if compiled else loss_of
    times, losses = [], []
    for _ in range(WARM_UPS + args.steps):
        if gpu:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        loss = forward(*(x[:, :-1].to(args.device) for x in batch))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # waits for the whole step
        times.append(1000 * (time.perf_counter() - start))
    memory = {"mib": torch.cuda.max_memory_allocated() / 2**20} if gpu else {}
    return {"ms": statistics.median(times[WARM_UPS:]), **memory, "first_loss": losses[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/release/bin/fusel-distill")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="bf16", choices=["bf16", "f32"])
    sizes = {
        "layers": 6,
        "width": 512,
        "vocab": 50257,
        "batch": 16,
        "seq-len": 512,
        "top-k": 32,
        "steps": 20,
    }
    for name, size in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    parser.add_argument("--no-compile", action="store_true")
    args = parser.parse_args()

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=args.vocab,
        hidden_size=args.width,
        num_hidden_layers=args.layers,
        intermediate_size=(args.width * 8 // 3 + 63) // 64 * 64,
        num_attention_heads=max(1, args.width // 64),
        tie_word_embeddings=True,
    )
    tokens = torch.randint(args.vocab, (args.batch, args.seq_len + 1))
    ids = (tokens[..., None] + torch.randperm(args.vocab)[: args.top_k]) % args.vocab
    batch = [tokens, ids, torch.randn(ids.shape).log_softmax(-1) - 0.1]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        transformers.LlamaForCausalLM(config).save_pretrained(folder / "student")
        write_cache(folder / "cache", tokens, ids, batch[2], args.vocab)
        for method in ("fused", "dense"):
            print(
                json.dumps({"way": f"fusel, {method}", **in_fusel(args, folder, method)}),
                flush=True,
            )
        for way in ("eager",) if args.no_compile else ("eager", "compiled"):
            print(
                json.dumps({"way": way, **in_pytorch(args, folder, batch, way == "compiled")}),
                flush=True,
            )


if __name__ == "__main__":
    main()
