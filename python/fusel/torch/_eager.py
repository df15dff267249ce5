"""A loss on PyTorch's tape."""

from typing import Any

import torch
from torch import Tensor

from ._call import Error, Run, Settings, Tensors, refuse_create_graph


def may_overwrite(tensors: Tensors, settings: Settings) -> bool:
    """Logits are taken only whole, and only if no other input shares their memory."""
    logits = tensors.values
    if tensors.weight is not None or not settings.wanted[0] or settings.method != "fused":
        return False
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return False  # as in a checkpoint, where PyTorch does not check saved tensors for writes
    memory = logits.untyped_storage().data_ptr()
    shared = any(x is not None and x.untyped_storage().data_ptr() == memory for x in tensors[1:])
    return logits.is_contiguous() and not logits._is_view() and not shared


def guard_overwritten(logits: Tensor) -> list[int]:
    """Makes any other gradient of the logits an error. Ours puts its address in the list."""
    torch.autograd.graph.increment_version(logits)  # for the ops that saved them
    own: list[int] = []
    leaf, version = logits.detach() if logits.is_leaf else None, logits._version

    def check(grad: Tensor) -> None:
        refilled = leaf is not None and leaf._version != version
        if not refilled and grad.data_ptr() not in own:
            raise Error(
                f"backward: these {list(grad.shape)} logits were given up to a loss; "
                "turn overwrite_logits off to reuse them"
            )
        own.clear()

    logits.register_hook(check)
    return own


class FuselLoss(torch.autograd.Function):
    """Gives `value` its history. The other fields of Loss go around it, in `results`."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Run, Any, list[Any], list[int]], *student: Any) -> Any:
        ctx.run, tensors, results, ctx.own = call
        # An inference tensor cannot be saved, but neither can it be written to.
        held = {i: tensors[i] for i in ctx.run.history.held()}
        ctx.saved = [i for i, x in held.items() if not x.is_inference()]
        ctx.save_for_backward(*(held[i] for i in ctx.saved))
        return results[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph()
        # If a hook gives back a copy with other strides, the run still has the original.
        ctx.run.follow(zip(ctx.saved, ctx.saved_tensors, strict=True))
        guarded = ctx.run.overwritten is not None
        grads = ctx.run.backward(upstream)
        if guarded:
            ctx.own.append(grads[0].data_ptr())
        return None, *grads


def loss(tensors: Tensors, settings: Settings) -> list[Tensor | None]:
    if settings.overwrite_logits is True and not may_overwrite(tensors, settings):
        settings = settings._replace(overwrite_logits=False)
    run = Run(tensors, settings)
    results = run.forward(tensors, settings)
    if any(settings.wanted):
        own = guard_overwritten(tensors.values) if settings.overwrite_logits else []
        attach: Any = FuselLoss.apply
        results[0] = attach((run, tensors, results, own), *tensors[:3])
    return results
