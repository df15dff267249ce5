"""fusel's losses, on PyTorch's tensors, tape, streams and memory.

Leading dimensions are rows and V is the vocabulary. The manual's page on losses has the formulas.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, overload

import torch
from torch import Tensor

from fusel import _core
from fusel._core import Error, OutOfMemory

from . import _chunks, _compiled, _eager, _rows
from ._schema import STUDENT

__all__ = [
    "Error",
    "Head",
    "LogProbs",
    "Loss",
    "OutOfMemory",
    "Probs",
    "TopK",
    "cross_entropy",
    "distill",
    "log_probs",
    "logits",
    "map_logits",
    "synchronize",
    "top_k",
    "with_samples",
]

Divergence = Literal[
    "cross_entropy",
    "forward_kl",
    "reverse_kl",
    "jsd",
    "total_variation",
    "skew_forward_kl",
    "skew_reverse_kl",
]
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
    for "bucket", `tail_logprob` [...] may give their mass exactly. `temperature` is what the
    teacher's logits were divided by, and a loss at another one is refused. If it is None, it is
    taken to be the loss's. `samples` [..., M] were drawn from the other ids, for `with_samples`.
    """

    ids: Tensor
    logprobs: Tensor
    tail: Tail = "bucket"
    tail_logprob: Tensor | None = None
    temperature: float | None = None
    samples: Tensor | None = None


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
    agreement: Tensor | None = None  #: with `metrics`: the rows whose argmax is the teacher's
    soft_entropy: Tensor | None = None  #: as `entropy`, at the loss's temperature


@dataclass
class LogProbs:
    """The first two have a history. They are f32, or f64 for an f64 student."""

    values: Tensor  #: [..., K]; 0 in an empty slot and in a skipped row
    entropy: Tensor | None  #: [...], if it was asked for; 0 in a skipped row
    argmax: Tensor  #: [...]; -1 in a skipped row


# DDP and FSDP look through a module's output for the tensors that have a history.
for _kind in (Head, Loss, LogProbs):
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
    fields = {
        "labels": labels,
        "label_smoothing": label_smoothing,
        "z_loss": z_loss,
        "ignore_index": ignore_index,
        "shift": shift,
        "weights": weights,
        "vocab_size": vocab_size,
        "reduction": reduction,
        "divisor": divisor,
        "method": method,
        "chunk_rows": chunk_rows,
        "overwrite_logits": overwrite_logits,
        "metrics": metrics,
    }
    return _evaluate("cross_entropy", student, fields)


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
        beta: The teacher's share of the mixture, in "jsd" and the skew KLs.
        temperature: Divides logits in the soft term. A TopK must have the same. No T² is implied.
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
        metrics: Also fill `correct`, `entropy`, `agreement` and `soft_entropy`.

    Raises:
        Error: For bad input. On a GPU, a bad label or id may give NaN and raise in a later call.
    """
    fields = {
        "labels": labels,
        "label_smoothing": label_smoothing,
        "z_loss": z_loss,
        "ignore_index": ignore_index,
        "shift": shift,
        "weights": weights,
        "vocab_size": vocab_size,
        "reduction": reduction,
        "divisor": divisor,
        "method": method,
        "chunk_rows": chunk_rows,
        "overwrite_logits": overwrite_logits,
        "metrics": metrics,
        "teacher": teacher,
        "divergence": divergence,
        "beta": beta,
        "temperature": temperature,
        "soft_weight": soft_weight,
        "hard_weight": hard_weight,
    }
    return _evaluate("distill", student, fields)


def log_probs(
    student: Tensor | Head,
    ids: Tensor,
    *,
    temperature: float = 1.0,
    entropy: bool = False,
    weights: Tensor | None = None,
    vocab_size: int | None = None,
    chunk_rows: int | None = None,
    method: Method = "fused",
) -> LogProbs:
    """The student's log-probabilities at `ids` [..., K], where -1 is an empty slot.

    The logits of a Head exist a chunk of rows at a time. The options are as in `distill`; a
    row's weight multiplies its values and its entropy.
    """
    fields = _student("log_probs", student) | {"ids": ids, "weights": weights, "method": method}
    fields |= {"temperature": temperature, "vocab_size": vocab_size, "chunk_rows": chunk_rows}
    values, argmax, *rest = _rows.evaluate("log_probs", fields | {"entropy": entropy})
    return LogProbs(values, rest[0] if rest else None, argmax)


def top_k(
    teacher: Tensor | Head,
    k: int,
    *,
    temperature: float = 1.0,
    vocab_size: int | None = None,
    chunk_rows: int | None = None,
) -> TopK:
    """The k likeliest ids of each row, best first, with the exact tail. It has no history."""
    options = {"temperature": temperature, "vocab_size": vocab_size, "chunk_rows": chunk_rows}
    with torch.no_grad():
        ids, logprobs, tail = _rows.evaluate(
            "top_k", _student("top_k", teacher) | options | {"k": k}
        )
    return TopK(ids, logprobs, tail_logprob=tail, temperature=temperature)


def with_samples(teacher: TopK) -> TopK:
    """The top k and the samples, which share the tail's mass.

    Under cross-entropy, its gradient is on average that of forward KL from the whole teacher.
    """
    if teacher.samples is None or teacher.tail_logprob is None:
        raise Error("with_samples: the TopK needs samples and a tail_logprob")
    each = teacher.tail_logprob[..., None] - math.log(teacher.samples.shape[-1])
    ids = torch.cat([teacher.ids, teacher.samples], -1)
    logprobs = torch.cat([teacher.logprobs, each.expand(teacher.samples.shape)], -1)
    return TopK(ids, logprobs, "drop", temperature=teacher.temperature)


def logits(head: Head) -> Tensor:
    """All the logits that a Head stands for, with their history, in f32 or f64."""
    head = _checked("logits", head)
    rows = torch.atleast_2d(head.hidden).flatten(0, -2)
    found = _chunks.logits_of(head, rows, _chunks.Sink.apply(head.weight))
    return found.view(*head.hidden.shape[:-1], len(head.weight))


@overload
def map_logits(head: Head, f: Callable[[Tensor, int], Tensor], /, chunk_rows: int) -> Tensor: ...
@overload
def map_logits(
    student: Head, teacher: Head, f: Callable[[Tensor, Tensor], Tensor], /, **options: Any
) -> Tensor: ...
def map_logits(head: Head, other: Any, /, *more: Any, **options: Any) -> Tensor:
    """Any loss that is written in PyTorch, in the memory of one chunk of logits.

    With one head, f gets up to `chunk_rows` rows of logits and the number of the first, and gives
    a value for each row. The result has the head's leading dimensions.

    With a student and a teacher, f gets both sides' logits of some rows that count, and its values
    are weighted and reduced. The teacher gets no gradient. The options are `distill`'s
    `temperature`, `labels`, `ignore_index`, `shift`, `weights`, `vocab_size`, `reduction`,
    `divisor` and `chunk_rows`.

    Backward calls f again. Tensors that it holds get their gradients too.
    """
    head = _checked("map_logits", head)
    if callable(other):
        return _chunks.map_rows(head, other, *more, **options)
    return _chunks.map_pair(head, _checked("map_logits", other), *more, **options)


def synchronize(device: torch.device | str | int = "cuda") -> None:
    """Waits for a GPU, and raises Error if a loss has met a bad label, id or weight there."""
    device = torch.device(device)
    if device.type == "cuda":
        _core.synchronize(torch.cuda.current_device() if device.index is None else device.index)


_WANTS = tuple((name, f"wants_{name}") for name in STUDENT)


def _autocast(x: Any) -> Any:
    """What autocast would hand to a linear layer."""
    if not isinstance(x, Tensor) or not torch.is_autocast_enabled(x.device.type):
        return x
    narrows = x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if narrows else x


def _checked(op: str, head: object) -> Head:
    """The head as autocast would have it. This is for what does not pass through the C++ checks."""
    if not isinstance(head, Head):
        raise Error(f"{op}: it takes a Head, not a {type(head).__name__}")
    hidden, weight = _autocast(head.hidden), _autocast(head.weight)
    if weight.dim() != 2 or hidden.shape[-1:] != weight.shape[1:] or hidden.dtype != weight.dtype:
        found = ", ".join(f"{list(x.shape)} of {x.dtype}" for x in (hidden, weight))
        raise Error(f"{op}: hidden and weight must be [..., H] and [V, H] of one dtype: {found}")
    if head.bias is not None and head.bias.shape != weight.shape[:1]:
        raise Error(f"{op}: the bias must be [{len(weight)}], but is {list(head.bias.shape)}")
    return replace(head, hidden=hidden, weight=weight)


def _head(op: str, owner: str, head: Head, prefix: str) -> dict[str, Any]:
    if head.weight is None:
        raise Error(f"{op}: the {owner}'s weight is None")
    return {
        prefix + "values": _autocast(head.hidden),
        prefix + "weight": _autocast(head.weight),
        prefix + "bias": head.bias,
        prefix + "scale": head.scale,
        prefix + "softcap": head.softcap,
    }


def _teacher(given: object) -> dict[str, Any]:
    if isinstance(given, Tensor):
        return {"teacher": "logits", "teacher_values": given.detach()}
    if isinstance(given, Head):
        return {"teacher": "head", **_head("distill", "teacher", given, "teacher_")}
    if isinstance(given, Probs):
        return {"teacher": "probs", "teacher_values": given.values}
    if isinstance(given, TopK):
        top = {"ids": given.ids, "tail": given.tail, "tail_logprob": given.tail_logprob}
        own = {"teacher_values": given.logprobs, "teacher_temperature": given.temperature}
        return {"teacher": "top_k", **top, **own}
    found = type(given).__name__
    raise Error(f"distill: the teacher must be one of Tensor, Head, Probs, TopK, but is {found}")


def _student(op: str, given: object) -> dict[str, Any]:
    # What jit.trace records must serve in any grad mode, whichever inputs then learn.
    always = torch.jit.is_tracing()
    if isinstance(given, Head):
        fields = _head(op, "student", given, "")
    elif isinstance(given, Tensor):
        # A subclass, such as a patched model's logits, may hold no values until an op asks.
        fields = {"values": given if always or given.requires_grad else given.detach()}
    else:
        raise Error(f"{op}: the student must be one of Tensor, Head, but is {type(given).__name__}")
    learns = torch.is_grad_enabled()
    for name, key in _WANTS:
        x = fields.get(name)
        fields[key] = x is not None and (always or learns and getattr(x, "requires_grad", False))
    return fields


def _evaluate(op: str, student: object, fields: dict[str, Any]) -> Loss:
    """Flattens the arguments into the fields that the C++ side reads by name."""
    fields.update(_student(op, student))
    if op == "distill":
        fields.update(_teacher(fields["teacher"]))
    if isinstance(fields["divisor"], Tensor):
        fields["divisor_tensor"] = fields.pop("divisor")
    way = _compiled if _eager.is_traced() else _eager
    return Loss(*way.loss(fields))
