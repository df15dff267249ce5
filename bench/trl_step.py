"""Times a step of TRL's DistillationTrainer on a GPU, as it comes and after patch_trl().

The student is Qwen2.5-0.5B and the teacher Qwen2.5-1.5B, with random weights in bf16. Completions
are drawn at random, since generating them costs both ways the same and would hide the rest.
"""

import argparse
import gc
import itertools
import json
import os
import statistics
import tempfile
import time
from typing import Any

import torch
import transformers as hf
import trl
from datasets import Dataset
from step_workloads import QWEN, random_model
from tokenizers import Tokenizer, models

from fusel.hf import patch_trl

WARM_UPS = 3


def measure(patched: bool, args: argparse.Namespace) -> dict[str, float]:
    ends = []

    class Trainer(trl.DistillationTrainer):
        def _generate_single_turn(self, prompts: list[Any], *_: object, **__: object) -> Any:
            return torch.randint(2, QWEN["0.5b"].vocab_size, (len(prompts), args.length)).tolist()

    class Clock(hf.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            torch.cuda.synchronize()
            ends.append(time.perf_counter())

    if patched:
        patch_trl()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({"end": 0, "prompt": 1}, "end"))
    steps = WARM_UPS + args.steps
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.DistillationConfig(
            folder,
            max_steps=steps,
            per_device_train_batch_size=args.batch,
            max_completion_length=args.length,
            beta=args.beta,
            gradient_checkpointing=args.recompute,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(
            random_model(QWEN["0.5b"]),
            random_model(QWEN["1.5b"]),
            settings,
            train_dataset=Dataset.from_dict({"prompt": ["prompt"] * args.batch * steps}),
            processing_class=hf.PreTrainedTokenizerFast(
                tokenizer_object=words, eos_token="end", pad_token="end"
            ),
            callbacks=[Clock()],
        )
        trainer.remove_callback(hf.PrinterCallback)
        loss = trainer.train().training_loss
    seconds = statistics.median(b - a for a, b in itertools.pairwise(ends[WARM_UPS - 1 :]))
    peak = torch.cuda.max_memory_allocated() - before
    return {"ms": 1000 * seconds, "mib": peak / 2**20, "loss": loss}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=2048, help="of a completion")
    parser.add_argument("--beta", type=float, default=trl.DistillationConfig.beta)
    parser.add_argument("--recompute", action="store_true", help="checkpoint the student's layers")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    # With more than one GPU, the trainer would wrap the student in DataParallel.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    report: dict[str, Any] = {"torch": torch.__version__, "trl": trl.__version__}
    for way in ("stock", "patched"):  # In this order, since a patch cannot be taken off.
        report[way] = measure(way == "patched", args)
    print(json.dumps({"device": torch.cuda.get_device_name()} | report))


if __name__ == "__main__":
    main()
