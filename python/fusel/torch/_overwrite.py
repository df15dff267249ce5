"""When the gradient may take the logits' memory, and how a later use of them is caught."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fusel._core import Error

#: The storages of overwritten logits, each with the version that its tensor had then.
given_up: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()


def is_safe(fields: dict[str, Any]) -> bool:
    """Logits are taken only whole, and only if no other input shares their memory."""
    logits = fields["values"]
    if "weight" in fields or not fields["wants_values"] or logits.layout != torch.strided:
        return False
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return False  # In a checkpoint, PyTorch does not check saved tensors for writes.
    others = [x for key, x in fields.items() if key != "values" and isinstance(x, Tensor)]
    shared = any(torch._C._is_alias_of(x, logits) for x in others)
    return logits.is_contiguous() and not logits._is_view() and not shared


def error_for(logits: Tensor, op: str) -> Error:
    return Error(
        f"{op}: these {list(logits.shape)} logits were given up to a loss; "
        "turn overwrite_logits off to reuse them"
    )


def refuse_if_given_up(x: object) -> None:
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_inference():
        return
    if given_up.get(x.untyped_storage()) == x._version:
        raise error_for(x, "loss")


class Guard:
    """Makes any gradient of overwritten logits an error, other than the loss's own."""

    def __init__(self) -> None:
        self.armed = False
        self.own_address: int | None = None

    def arm(self, logits: Tensor) -> None:
        torch.autograd.graph.increment_version(logits)  # Ops that saved the logits will now raise.
        self.armed = True
        self.version = given_up[logits.untyped_storage()] = logits._version
        self.leaf = logits.detach() if logits.is_leaf else None
        hook: Any = logits.register_hook
        hook(self.check)

    def check(self, grad: Tensor) -> None:
        refilled = self.leaf is not None and self.leaf._version != self.version
        if not refilled and grad.data_ptr() != self.own_address:
            raise error_for(grad, "backward")
        self.own_address = None
