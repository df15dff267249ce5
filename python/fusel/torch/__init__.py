"""fusel's two losses, on PyTorch's tensors, tape, streams and memory.

Leading dimensions are rows and V is the vocabulary. The manual's page on losses has the formulas.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fusel import _core

from . import _compiled, _eager
from ._call import NAMES, Error, OutOfMemory, Settings, Tensors

__all__ = [
    "Error",
    "Head",
    "Loss",
    "OutOfMemory",
    "Probs",
    "TopK",
    "cross_entropy",
    "distill",
    "synchronize",
]

Divergence = Literal["cross_entropy", "forward_kl", "reverse_kl", "jsd"]
Tail = Literal["bucket", "drop", "renormalize_teacher", "renormalize_both"]
Reduction = Literal["mean", "sum", "none"]
Method = Literal["fused", "dense"]


@dataclass(frozen=True)
class Head:
    """Logits that are yet to be computed, and that a fused loss never holds whole.

    They are `scale * (hidden @ weight.T + bias)`, and then `softcap * tanh(· / softcap)` if
    softcap > 0. `hidden` is [..., H], `weight` [V, H] and `bias` [V].
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float = 0.0


@dataclass(frozen=True)
class Probs:
    """A teacher's probabilities, [..., V]."""

    values: Tensor


@dataclass(frozen=True)
class TopK:
    """A teacher's likeliest ids and their log-probabilities, [..., K].

    A slot with id -1 or log-probability -inf is empty. `tail` says what becomes of the other ids;
    for "bucket", `tail_logprob` [...] may give their mass exactly.
    """

    ids: Tensor
    logprobs: Tensor
    tail: Tail = "bucket"
    tail_logprob: Tensor | None = None


@dataclass
class Loss:
    """Only `value` has a history. It is f32, or f64 for an f64 student."""

    value: Tensor
    hard: Tensor  #: the two terms without their weights, reduced as `value` is
    soft: Tensor
    count: Tensor  #: the rows that counted
    weight_sum: Tensor
    correct: Tensor | None = None  #: with `metrics`: the rows whose argmax is their label
    entropy: Tensor | None = None  #: with `metrics`: the sum of the student's entropies


# DDP and FSDP look through a module's output for the tensors that have a history.
for _kind in (Head, Loss):
    torch.utils._pytree.register_dataclass(_kind)


def cross_entropy(
    student: Tensor | Head,
    labels: Tensor,
    *,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    ignore_index: int = -100,
    shift: bool = False,
    weights: Tensor | None = None,
    vocab_size: int | None = None,
    reduction: Reduction = "mean",
    divisor: float | Tensor | None = None,
    method: Method = "fused",
    chunk_rows: int | None = None,
    overwrite_logits: bool = False,
    metrics: bool = False,
) -> Loss:
    """The cross-entropy of logits [..., V] or a Head against `labels`, one a row.

    The options are those of `distill`.
    """
    return _evaluate(
        "cross_entropy",
        student,
        None,
        labels,
        weights,
        divisor,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        ignore_index=ignore_index,
        shift=shift,
        vocab_size=vocab_size,
        reduction=reduction,
        method=method,
        chunk_rows=chunk_rows,
        overwrite_logits=overwrite_logits,
        metrics=metrics,
    )


def distill(
    student: Tensor | Head,
    teacher: Tensor | Head | Probs | TopK,
    *,
    divergence: Divergence = "forward_kl",
    beta: float = 0.5,
    temperature: float = 1.0,
    soft_weight: float = 1.0,
    labels: Tensor | None = None,
    hard_weight: float = 0.0,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    ignore_index: int = -100,
    shift: bool = False,
    weights: Tensor | None = None,
    vocab_size: int | None = None,
    reduction: Reduction = "mean",
    divisor: float | Tensor | None = None,
    method: Method = "fused",
    chunk_rows: int | None = None,
    overwrite_logits: bool = False,
    metrics: bool = False,
) -> Loss:
    """soft_weight × the divergence from the teacher + hard_weight × the cross-entropy on labels.

    Args:
        student: Logits [..., V], or a Head.
        teacher: Logits, a Head, Probs or TopK. It gets no gradient.
        divergence: Of the soft term.
        beta: The teacher's share of the mixture in "jsd".
        temperature: Divides logits in the soft term. No T² factor is implied.
        labels: One a row, for the hard term and for `ignore_index`.
        label_smoothing: Of the hard term.
        z_loss: The factor of logsumexp(logits)² in the hard term.
        ignore_index: A row with this label is skipped in both terms.
        shift: Position t takes the label and weight of t + 1. The teacher's rows do not move.
        weights: One a row, boolean or not negative. 0 skips the row.
        vocab_size: Only this many columns count, on both sides.
        reduction: "none" gives each row's loss.
        divisor: Of "mean", in place of the sum of the weights.
        method: "dense" is the plain definition, which holds all the logits.
        chunk_rows: The rows of a Head that are worked on at once.
        overwrite_logits: The gradient may take their memory. Use them for nothing else.
        metrics: Also fill `correct` and `entropy`.

    Raises:
        Error: For bad input. On a GPU, a bad label or id may give NaN and raise in a later call.
    """
    return _evaluate(
        "distill",
        student,
        teacher,
        labels,
        weights,
        divisor,
        divergence=divergence,
        beta=beta,
        temperature=temperature,
        soft_weight=soft_weight,
        hard_weight=hard_weight,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        ignore_index=ignore_index,
        shift=shift,
        vocab_size=vocab_size,
        reduction=reduction,
        method=method,
        chunk_rows=chunk_rows,
        overwrite_logits=overwrite_logits,
        metrics=metrics,
    )


def synchronize(device: torch.device | str | int = "cuda") -> None:
    """Waits for a GPU, and raises Error if a loss has met a bad label, id or weight there."""
    device = torch.device(device)
    if device.type == "cuda":
        _core.synchronize(torch.cuda.current_device() if device.index is None else device.index)


def _autocast(x: Any) -> Any:
    """What autocast would hand to a linear layer."""
    if not isinstance(x, Tensor) or not torch.is_autocast_enabled(x.device.type):
        return x
    narrows = x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if narrows else x


class _Side(NamedTuple):
    kind: str
    tensors: tuple[Any, Any, Any] = (None, None, None)
    scale: float = 1.0
    softcap: float = 0.0


def _side(op: str, name: str, given: object, kinds: tuple[type, ...]) -> _Side:
    if not isinstance(given, kinds):
        names = ", ".join(kind.__name__ for kind in kinds)
        raise Error(f"{op}: the {name} must be one of {names}, but is {type(given).__name__}")
    if isinstance(given, Head):
        if given.weight is None:
            raise Error(f"{op}: the {name}'s weight is None")
        tensors = _autocast(given.hidden), _autocast(given.weight), given.bias
        return _Side("head", tensors, given.scale, given.softcap)
    if isinstance(given, Probs):
        return _Side("probs", (given.values, None, None))
    if isinstance(given, TopK):
        return _Side("top_k", (given.logprobs, None, None))
    return _Side("logits", (given, None, None))


def _evaluate(
    op: str, student: Any, teacher: Any, labels: Any, weights: Any, divisor: Any, **options: Any
) -> Loss:
    own = _side(op, "student", student, (Tensor, Head))
    other = _Side("none")
    if op == "distill":
        other = _side(op, "teacher", teacher, (Tensor, Head, Probs, TopK))
    top = teacher if other.kind == "top_k" else None
    constants = (
        *other.tensors,
        *((top.ids, top.tail_logprob) if top else (None, None)),
        labels,
        weights,
        divisor if isinstance(divisor, Tensor) else None,
    )
    tensors = Tensors(*own.tensors, *constants)
    for name, x in zip(NAMES, tensors, strict=True):
        if not isinstance(x, Tensor) and (x is not None or name == NAMES[0]):
            raise Error(f"{op}: {name} must be a Tensor, but is {type(x).__name__}")
        if x is not None and (x.layout != torch.strided or not (x.is_cuda or x.is_cpu)):
            found = f"{x.layout} on {x.device}"
            raise Error(f"{op}: {name} must be dense and on the CPU or CUDA, but is {found}")
    learns = torch.is_grad_enabled()
    settings = Settings(
        wanted=[learns and x is not None and x.requires_grad for x in own.tensors],
        teacher=other.kind,
        tail=top.tail if top else "bucket",
        scale=own.scale,
        softcap=own.softcap,
        teacher_scale=other.scale,
        teacher_softcap=other.softcap,
        divisor=None if isinstance(divisor, Tensor) else divisor,
        **options,
    )
    way = _compiled if torch.compiler.is_compiling() else _eager
    return Loss(*way.loss(tensors, settings))
