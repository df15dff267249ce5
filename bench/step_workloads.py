"""The models and batches on which a whole step is timed. Weights and tokens are random."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from torch import Tensor

TOP_K = 32


def config(
    family: str,
    vocab: int,
    layers: int,
    widths: tuple[int, int],
    heads: tuple[int, int],
    **more: int,
) -> Any:
    return hf.AutoConfig.for_model(
        family,
        vocab_size=vocab,
        num_hidden_layers=layers,
        hidden_size=widths[0],
        intermediate_size=widths[1],
        num_attention_heads=heads[0],
        num_key_value_heads=heads[1],
        max_position_embeddings=32768,
        tie_word_embeddings=True,
        **more,
    )


@dataclass
class Workload:
    student: Any
    batch: int
    length: int
    teacher: Any = None  #: A live one, under forward KL. Without it the teacher is a top-k cache.
    labels_only: bool = False
    accumulate: int = 1
    packed: bool = False  #: The rows are then filled with documents of a median 300 tokens.

    def draw(self) -> tuple[Tensor, Tensor, Tensor]:
        """Tokens, with the ids and log-probabilities of a top k for each."""
        torch.manual_seed(0)
        vocab = self.student.vocab_size
        tokens = torch.randint(vocab, (self.batch * (8 if self.packed else 1), self.length + 1))
        ids = (tokens[..., None] + torch.randperm(vocab)[:TOP_K]) % vocab
        return tokens, ids, torch.randn(ids.shape).log_softmax(-1) - 0.1

    def offsets(self) -> Tensor:
        """Where each document starts among those tokens, and where the last ends."""
        total = self.draw()[0].numel()
        if not self.packed:
            return torch.arange(0, total + 1, self.length + 1)
        ends = torch.empty(total).log_normal_(5.7, 0.8).clamp(8, self.length).long().cumsum(0)
        return torch.cat([torch.tensor([0]), ends[ends < total - 1], torch.tensor([total])])


def random_model(config: Any) -> Any:
    create: Any = hf.AutoModelForCausalLM.from_config
    with torch.device("cuda"):
        return create(config, dtype=torch.bfloat16, attn_implementation="sdpa")


QWEN = {
    "0.5b": config("qwen2", 151936, 24, (896, 4864), (14, 2)),
    "1.5b": config("qwen2", 151936, 28, (1536, 8960), (12, 2)),
    "3b": config("qwen2", 151936, 36, (2048, 11008), (16, 2)),
}
QWEN3 = {
    "0.6b": config("qwen3", 151936, 28, (1024, 3072), (16, 8), head_dim=128),
    "1.7b": config("qwen3", 151936, 28, (2048, 6144), (16, 8), head_dim=128),
    "4b": config("qwen3", 151936, 36, (2560, 9728), (32, 8), head_dim=128),
}
GEMMA3 = {
    size: config("gemma3_text", 262144, layers, widths, (4, 1), head_dim=256, sliding_window=512)
    for size, layers, widths in [("270m", 18, (640, 2048)), ("1b", 26, (1152, 6912))]
}
QWEN3_5 = config(
    "qwen3_5_text", 248320, 24, (1024, 3584), (8, 2), head_dim=256, linear_num_value_heads=16
)
STANDARD = {
    "6x512": Workload(config("llama", 50304, 6, (512, 1408), (8, 8)), 16, 512),
    "smollm2-135m": Workload(config("llama", 49152, 30, (576, 1536), (9, 3)), 16, 2048),
    "qwen2.5-0.5b": Workload(QWEN["0.5b"], 8, 2048),
    "qwen2.5-0.5b-8k": Workload(QWEN["0.5b"], 2, 8192),
    "llama-3.2-1b": Workload(config("llama", 128256, 16, (2048, 8192), (32, 8)), 8, 2048),
    "qwen2.5-0.5b-live": Workload(QWEN["0.5b"], 8, 2048, teacher=QWEN["1.5b"]),
    "qwen3-0.6b": Workload(QWEN3["0.6b"], 8, 2048),
    "qwen3-0.6b-packed": Workload(QWEN3["0.6b"], 8, 2048, packed=True),
    "qwen3-0.6b-live": Workload(QWEN3["0.6b"], 8, 2048, teacher=QWEN3["4b"]),
    "gemma3-270m": Workload(GEMMA3["270m"], 8, 2048),
    "gemma3-270m-packed": Workload(GEMMA3["270m"], 8, 2048, packed=True),
    "gemma3-1b": Workload(GEMMA3["1b"], 8, 2048),
    # PyTorch needs flash-linear-attention and causal-conv1d for these.
    "qwen3.5-0.8b": Workload(QWEN3_5, 8, 2048),
    "qwen3.5-0.8b-packed": Workload(QWEN3_5, 8, 2048, packed=True),
}
WORKLOADS = STANDARD | {
    "smollm2-360m": Workload(config("llama", 49152, 32, (960, 2560), (15, 5)), 12, 1500),
    "qwen3-1.7b": Workload(QWEN3["1.7b"], 6, 1536),
    "qwen3.5-0.8b-8k": Workload(QWEN3_5, 2, 8192),
    "qwen2.5-3b": Workload(QWEN["3b"], 8, 2048),
    # These are llmq's published settings: labels alone, and 524,288 tokens a step.
    **{
        f"llmq-{size}": Workload(QWEN[size], batch, 1024, labels_only=True, accumulate=512 // batch)
        for size, batch in {"0.5b": 32, "1.5b": 16, "3b": 4}.items()
    },
}
