"""A loss on PyTorch's tape."""

import weakref
from typing import Any

import torch
from torch import Tensor

from ._call import Error, Run, Settings, Tensors


def may_overwrite(tensors: Tensors, settings: Settings) -> bool:
    """Logits are taken only whole, and only if no other input shares their memory."""
    logits = tensors.values
    if tensors.weight is not None or not settings.wanted[0] or settings.method != "fused":
        return False
    memory = logits.untyped_storage().data_ptr()
    shared = any(x is not None and x.untyped_storage().data_ptr() == memory for x in tensors[1:])
    return logits.is_contiguous() and not logits._is_view() and not shared


def guard_overwritten(logits: Tensor, run: Run) -> list[int]:
    """Makes any other gradient of the logits an error. Ours puts its address in the list."""
    torch.autograd.graph.increment_version(logits)  # for the ops that saved them
    own: list[int] = []

    def check(grad: Tensor) -> None:
        if grad.data_ptr() not in own:
            raise Error(
                f"backward: these {list(grad.shape)} logits were given up to a loss; "
                "turn overwrite_logits off to reuse them"
            )

    weakref.finalize(run, logits.register_hook(check).remove)
    return own


class FuselLoss(torch.autograd.Function):
    """Gives `value` its history. The other fields of Loss go around it, in `results`."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Run, Tensors, list[Any], list[int]], *student: Any) -> Any:
        ctx.run, tensors, results, ctx.own = call
        # Saved only so that PyTorch checks for writes, which an inference tensor cannot have.
        held = (tensors[i] for i in ctx.run.history.held())
        ctx.save_for_backward(*(x for x in held if x is not None and not x.is_inference()))
        return results[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Error("backward: a loss has no gradient of its gradient; turn create_graph off")
        _ = ctx.saved_tensors
        grads = ctx.run.backward(upstream)
        if ctx.run.overwritten is not None:
            ctx.own.append(grads[0].data_ptr())
        return None, *grads


def loss(tensors: Tensors, settings: Settings) -> list[Tensor | None]:
    if settings.overwrite_logits is True and not may_overwrite(tensors, settings):
        settings = settings._replace(overwrite_logits=False)
    run = Run(tensors, settings)
    results = run.forward(tensors, settings)
    if any(settings.wanted):
        own = guard_overwritten(tensors.values, run) if settings.overwrite_logits else []
        results[0] = FuselLoss.apply((run, tensors, results, own), *tensors[:3])
    return results
