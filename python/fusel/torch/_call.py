"""A call of a loss in flat form, and its run in the C++ library."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusel import _core
from fusel._core import Error as Error

NAMES = tuple(_core.input_names)  # of the fields of Tensors, for errors


class OutOfMemory(Error, torch.OutOfMemoryError):
    """PyTorch's allocator had no room for a loss."""


class Tensors(NamedTuple):
    """In the order of `Input` in binding.cpp."""

    values: Tensor
    weight: Tensor | None
    bias: Tensor | None
    teacher_values: Tensor | None
    teacher_weight: Tensor | None
    teacher_bias: Tensor | None
    ids: Tensor | None
    tail_logprob: Tensor | None
    labels: Tensor | None
    weights: Tensor | None
    divisor_tensor: Tensor | None


class Settings(NamedTuple):
    """All that is not a tensor. The defaults are those that cross_entropy() requires."""

    wanted: list[bool]  # whether values, weight and bias need gradients
    teacher: str
    tail: str
    scale: float
    softcap: float
    teacher_scale: float
    teacher_softcap: float
    label_smoothing: float
    z_loss: float
    ignore_index: int
    shift: bool
    vocab_size: int | None
    reduction: str
    divisor: float | None
    method: str
    chunk_rows: int | None
    overwrite_logits: bool
    metrics: bool
    divergence: str = "forward_kl"
    beta: float = 0.5
    temperature: float = 1.0
    soft_weight: float = 1.0
    hard_weight: float = 0.0


DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "i64": torch.int64,
}


def allocate(size: int, gpu: int) -> torch.UntypedStorage | None:
    try:
        return torch.UntypedStorage(size, device="cpu" if gpu < 0 else gpu)
    except torch.OutOfMemoryError:
        return None


_core.take_memory_from(allocate)


def capsule(x: Tensor) -> object:
    """DLPack without the waits between streams that `__dlpack__` adds."""
    return torch._C._to_dlpack(x.resolve_neg())


def is_retained() -> bool:
    """Whether the backward pass in progress has retain_graph."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def refuse_create_graph() -> None:
    if torch.is_grad_enabled():
        raise Error("backward: a loss has no gradient of its gradient; turn create_graph off")


class Run:
    """One loss, between its forward and its backward."""

    def __init__(self, tensors: Tensors, settings: Settings) -> None:
        self.device = tensors.values.device
        self.history = _core.History()
        self.overwritten = tensors.values.detach() if settings.overwrite_logits else None

    def forward(self, tensors: Tensors, settings: Settings) -> list[Tensor | None]:
        """The fields of Loss."""
        capsules = tuple(None if x is None else capsule(x) for x in tensors)
        return self._invoke(self.history.forward, capsules, settings)

    def follow(self, inputs: Iterable[tuple[int, Tensor]]) -> bool:
        """Takes numbered inputs from where they are now: FSDP and the compiler move them."""
        moved = [self.history.follow(i, capsule(x)) for i, x in inputs]
        return all(moved)

    def backward(self, upstream: Tensor) -> list[Tensor | None]:
        """The gradients of values, weight and bias."""
        retained = is_retained()
        grads = self._invoke(self.history.backward, capsule(upstream), retained)
        if not retained:
            self.overwritten = None  # a loss that is kept must not keep its logits
        return grads

    def _invoke(self, function: Any, *arguments: object) -> list[Tensor | None]:
        gpu = self.device.type == "cuda"
        stream = torch._C._cuda_getCurrentRawStream(self.device.index) if gpu else 0
        try:
            results = function(*arguments, stream)
        except _core.OutOfMemory as error:
            raise OutOfMemory(*error.args) from None
        return [None if result is None else self._adopt(*result) for result in results]

    def _adopt(self, storage: Any, dtype: str, offset: int, shape: list[int]) -> Tensor:
        if storage is not None:
            empty = torch.empty(0, dtype=DTYPES[dtype], device=self.device)
            return empty.set_(storage, offset, shape, ())  # no strides: contiguous
        if 0 in shape or self.overwritten is None:
            return torch.empty(shape, dtype=DTYPES[dtype], device=self.device)
        return self.overwritten.detach()
