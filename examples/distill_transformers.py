"""Distils one transformers model into another with the same tokenizer, on a text file."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fusel.hf import head
from fusel.torch import Head, distill

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="in UTF-8")
parser.add_argument("--teacher", default="openai-community/gpt2")
parser.add_argument("--student", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--seq-len", type=int, default=128)
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--out", type=Path, default="student")
args = parser.parse_args()
if args.out.exists():
    parser.error(f"{args.out} exists; choose another --out")

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer: Any = AutoTokenizer.from_pretrained(args.teacher)
tokens = torch.tensor(tokenizer.encode(args.text.read_text("utf-8-sig")), device=device)
if len(tokens) < args.seq_len:
    parser.error(f"{args.text} has {len(tokens)} tokens, fewer than --seq-len")
windows = tokens.unfold(0, args.seq_len, 1)
# On a GPU, transformers would else fetch kernels from the hub.
load: Any = partial(AutoModelForCausalLM.from_pretrained, use_kernels=False)
teacher = load(args.teacher).to(device).eval().requires_grad_(False)
student = load(args.student, dtype=torch.float32).to(device).train()
optimizer = torch.optim.AdamW(student.parameters(), lr=args.lr)


def logits_to_be(model: Any, batch: torch.Tensor) -> Head:
    return head(model, model.base_model(batch, use_cache=False).last_hidden_state)


for step in range(1, args.steps + 1):
    batch = windows[torch.randint(len(windows), (8,))]
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        own, theirs = logits_to_be(student, batch), logits_to_be(teacher, batch)
        loss = distill(own, theirs, labels=batch, hard_weight=0.5, shift=True)
    loss.value.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: KL {loss.soft:.4f}, cross-entropy {loss.hard:.4f}")
student.save_pretrained(args.out)
tokenizer.save_pretrained(args.out)
