from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any

from torch import Tensor

divergences: list[str]

class Error(RuntimeError): ...
class OutOfMemory(Error): ...
class Context: ...

def forward(
    fields: dict[str, Any], on_overwrite: Callable[[], None] | None = None
) -> tuple[list[Any], Context]:
    """The nine fields of Loss, followed by the tensors to save for a fused loss's backward()."""

def backward(
    context: Context, saved: Sequence[Tensor | None], upstream: Tensor, retained: bool
) -> list[Any]:
    """The gradients of the student's values, weight and bias, or None for those not wanted."""

def forward_with_gradients(fields: dict[str, Any]) -> list[Any]:
    """The fields of a fused Loss, followed by the three gradients for an upstream of 1."""

def gradients(fields: dict[str, Any], upstream: Tensor) -> list[Any]:
    """As backward(), but computed from the call's inputs alone."""

def log_probs(fields: dict[str, Any]) -> tuple[list[Any], Context]:
    """The values, the argmax, the entropy or None, and then the tensors to save."""

def log_probs_backward(
    context: Context,
    saved: Sequence[Tensor | None],
    values: Tensor | None,
    entropy: Tensor | None,
    retained: bool,
) -> list[Any]:
    """As backward(), from the upstream gradients of the values and the entropy."""

def log_probs_gradients(
    fields: dict[str, Any], values: Tensor, entropy: Tensor | None
) -> list[Any]:
    """As gradients(), from the upstream gradients of the values and the entropy."""

def top_k(fields: dict[str, Any]) -> list[Any]:
    """The ids, their log-probabilities, and that of the tail."""

def logits(fields: dict[str, Any]) -> list[Any]:
    """A head's logits, without a history."""

def check_rows_call(fields: dict[str, Any], op: str) -> None:
    """Raises if a field of log_probs() or top_k() has the wrong type."""

def synchronize(gpu: int) -> None: ...

class CacheInfo:
    vocab_size: int
    temperature: float
    source: str
    documents: bool
    def __init__(
        self, vocab_size: int, temperature: float, source: str, documents: bool, /
    ) -> None: ...

def cache_info(folder: str | PathLike[str], /) -> CacheInfo | None: ...

class CacheWriter:
    def __init__(
        self, folder: str | PathLike[str], info: CacheInfo, rows: int, files: dict[str, bytes], /
    ) -> None: ...
    def size(self) -> int: ...
    def add(
        self,
        tokens: Tensor,
        ids: Tensor,
        logprobs: Tensor,
        tail_logprob: Tensor | None,
        temperature: float | None,
    ) -> None: ...
    def finish(self) -> None: ...

class TeacherCache:
    def __init__(self, folder: str | PathLike[str], /) -> None: ...
    def info(self) -> CacheInfo: ...
    def size(self) -> int: ...
    def read(self, sequence: int, /) -> list[Any]:
        """The tokens, the ids, their log-probabilities, and the tail's and the samples or None."""
