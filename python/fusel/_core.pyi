from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

divergences: list[str]

class Error(RuntimeError): ...
class OutOfMemory(Error): ...
class Context: ...

def forward(
    fields: dict[str, Any], on_overwrite: Callable[[], None] | None = None
) -> tuple[list[Any], Context]:
    """The seven fields of Loss, followed by the tensors to save for a fused loss's backward()."""

def backward(
    context: Context, saved: Sequence[Tensor | None], upstream: Tensor, retained: bool
) -> list[Any]:
    """The gradients of the student's values, weight and bias, or None for those not wanted."""

def forward_with_gradients(fields: dict[str, Any]) -> list[Any]:
    """The fields of a fused Loss, followed by the three gradients for an upstream of 1."""

def gradients(fields: dict[str, Any], upstream: Tensor) -> list[Any]:
    """As backward(), but computed from the call's inputs alone."""

def synchronize(gpu: int) -> None: ...
