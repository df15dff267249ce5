"""The logits of a patched model under no_grad, which are computed only if something reads them.

Trainer makes the same call whether it wants the loss alone or has a compute_metrics.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fusel import _core
from fusel.torch import Error, Head

#: What Trainer, Accelerate and DDP ask of every output, and what needs no values.
METADATA = {getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "requires_grad")}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def logits_of(head: Head) -> Any:
    return _core.logits(vars(head) | {"values": head.hidden})[0]


def versions(head: Head) -> list[int]:
    tensors = head.hidden, head.weight, head.bias
    return [x._version for x in tensors if x is not None and not x.is_inference()]


class LazyLogits(Tensor):
    """Gives any PyTorch function the logits in its place."""

    head: Head
    versions: list[int]
    computed: Tensor | None

    @classmethod
    def of(cls, head: Head) -> Tensor:
        if torch.compiler.is_compiling():  # Compiled code would read the blank in their place.
            found: Tensor = logits_of(head)
            return found
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # FSDP may free the gathered weights when forward ends.
            bias = None if head.bias is None else head.bias.clone()
            head = dataclasses.replace(head, weight=head.weight.clone(), bias=bias)
        dtype = torch.promote_types(head.hidden.dtype, torch.float32)
        blank = head.hidden.new_full((), torch.nan, dtype=dtype)
        lazy = blank.expand(*head.hidden.shape[:-1], len(head.weight)).as_subclass(cls)
        lazy.head, lazy.versions, lazy.computed = head, versions(head), None
        return lazy

    def compute(self) -> Tensor:
        if self.computed is None:
            if versions(self.head) != self.versions:
                raise Error("patch: the weights have changed since forward; read its logits sooner")
            self.computed = logits_of(self.head)
        return self.computed

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func not in METADATA:
            args, kwargs = tree_map_only(cls, cls.compute, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))
