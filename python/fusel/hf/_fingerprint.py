"""A hash of all that decides what a teacher says, by which a cache knows its own."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import nullcontext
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
