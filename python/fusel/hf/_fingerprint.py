"""How a cache knows its teacher: by a hash of all that decides what it says, or else by asking."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

#: Loading or saving a model may change these fields of its config, and they change no logit.
INCIDENTAL = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}


def essential(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {str(key): essential(x) for key, x in config.items() if key not in INCIDENTAL}


def plain_parts(x: Any) -> Iterator[Tensor]:
    """A sharded or quantized tensor holds its values in others."""
    if hasattr(x, "__tensor_flatten__"):
        for name in x.__tensor_flatten__()[0]:
            yield from plain_parts(getattr(x, name))
    elif isinstance(x, Tensor):
        yield x.detach()


def weights(model: Module) -> Iterator[Tensor]:
    """Buffers are left out, since the config gives them, and dynamic RoPE changes its own."""
    for module in model.modules():
        loaded: Any = nullcontext()
        if any(x.is_meta for x in module.parameters(recurse=False)):
            from accelerate.utils import align_module_device

            loaded = align_module_device(module, "cpu")  # Accelerate has offloaded them.
        with loaded:
            for parameter in module.parameters(recurse=False):
                yield from plain_parts(parameter)


def fingerprint(teacher: Any, tokenizer: Any) -> str:
    described = essential(teacher.config.to_dict()), tokenizer and tokenizer.get_vocab()
    digest = hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode())
    for x in weights(teacher):
        digest.update(x.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


@torch.no_grad()
def wrote_cache(teacher: Any, folder: str | PathLike[str], temperature: float) -> bool:
    """Whether the teacher repeats the first log-probabilities in a cache, up to bf16's noise."""
    from safetensors.torch import load_file

    shard = load_file(Path(folder, "shard-00000.safetensors"))
    used = (shard["ids"] >= 0) & shard["logprobs"].isfinite()
    if not used.any():
        return True
    rows = used.any(1).nonzero()[:64, 0]
    after = torch.searchsorted(shard["offsets"], rows[0], right=True)
    start, end = shard["offsets"][after - 1], shard["offsets"][after]
    rows = rows[rows < end]
    tokens = shard["tokens"][None, start : rows[-1] + 1].long().to(teacher.device)
    logits = teacher(tokens).logits[0, rows - start].float().cpu()
    ids = shard["ids"][rows].long().clamp(0, logits.shape[1] - 1)
    error = (logits / temperature).log_softmax(1).gather(1, ids) - shard["logprobs"][rows]
    return bool(error[used[rows]].abs().mean() * temperature < 0.15)
