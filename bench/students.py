"""Compares the ways to start a student, and the ways to teach it, by its held-out KL.

The starts have about the same share of the teacher's layer weights. The caches have the same bytes
for each token, and teach the pruned start. `plot.py --log OUT/*/log.jsonl` draws the curves.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path

STARTS = ["new", "even", "ranked", "pruned"]
CACHES = {"top-32": (32, 0), "top-16+32": (16, 32), "top-4+56": (4, 56)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default="build/release/bin/fusel-distill")
    parser.add_argument("--teacher", type=Path, required=True, help="a model's folder")
    parser.add_argument("--tokens", type=Path, required=True)
    parser.add_argument("--eval-tokens", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="gets a folder for each run")
    parser.add_argument("--runs", nargs="+", choices=[*STARTS, *CACHES], default=[*STARTS, *CACHES])
    parser.add_argument("--size", type=float, default=0.5)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--eval-max-tokens", type=int, default=1 << 16)
    args = parser.parse_args()

    def distill(*words: object) -> str:
        done = subprocess.run([args.program, *map(str, words)], capture_output=True, text=True)
        if done.returncode != 0:
            raise SystemExit(done.stderr)
        return done.stdout

    config = json.loads((args.teacher / "config.json").read_text())
    depth = config.get("num_hidden_layers") or config["n_layer"]
    layers = max(2, round(args.size * depth))
    even = ",".join(str(round(i * (depth - 1) / (layers - 1))) for i in range(layers))
    starts = {
        "new": [args.teacher / "config.json", "--layers", layers],
        "even": [args.teacher, "--keep-layers", even],
        "ranked": [args.teacher, "--layers", layers],
        "pruned": [args.teacher, "--size", args.size],
    }
    teacher = ["--teacher", args.teacher, "--seq-len", args.seq_len]
    steps = ["--steps", args.steps, "--batch", args.batch, "--overwrite"]

    for name in args.runs:
        began, out = time.monotonic(), args.out / name
        if name in CACHES:
            (top_k, samples), cache = CACHES[name], args.out / f"{name}.cache"
            distill(
                "cache",
                *teacher,
                "--tokens",
                args.tokens,
                "--top-k",
                top_k,
                "--samples",
                samples,
                "--out",
                cache,
            )
            data = ["--cache", cache, "--seq-len", args.seq_len]
        else:
            data = [*teacher, "--tokens", args.tokens, "--eval-tokens", args.eval_tokens]
            data += ["--eval-max-tokens", args.eval_max_tokens]
        distill(
            "train", *data, "--student", *starts.get(name, starts["pruned"]), *steps, "--out", out
        )
        seconds = time.monotonic() - began
        held_out = ["--tokens", args.eval_tokens, "--max-tokens", args.eval_max_tokens]
        scores = json.loads(distill("eval", "--model", out, *teacher, *held_out))
        kl, agreement = scores["kl"], scores["top1_agreement"]
        print(f"{name}: KL {kl:.4f}, agreement {agreement:.4f}, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
