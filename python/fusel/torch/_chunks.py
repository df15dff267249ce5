"""A function of the user's own, over a head's logits, a chunk of rows at a time."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from fusel._core import Error

from ._eager import refuse_create_graph

if TYPE_CHECKING:
    from . import Head

# Backward computes the logits again, and checkpoint() does not watch what it computes them from.
WRITTEN = "map_logits: {} has been written to in place since forward; call backward() first"


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """A product of 16-bit matrices is never rounded to 16 bits."""
    with torch.autocast(a.device.type, enabled=False):
        if a.itemsize > 2:
            return a @ b
        return torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else a.float() @ b.float()


class Sink(torch.autograd.Function):
    """Autograd sums in a tensor's own dtype, so the chunks send a weight's gradients to this
    stand-in, which has at least f32 and takes no memory."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        dtype = torch.promote_types(weight.dtype, torch.float32)
        return weight.new_zeros((), dtype=dtype).expand(weight.shape)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, sink: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return wide_product(hidden, weight.T)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        refuse_create_graph()
        hidden, weight = ctx.saved_tensors
        of_hidden, _, of_sink = ctx.needs_input_grad
        g = upstream.to(weight.dtype)
        d_hidden = wide_product(g, weight) if of_hidden else None
        return d_hidden, None, wide_product(g.T, hidden) if of_sink else None


def logits_of(head: "Head", hidden: Tensor, sink: Tensor) -> Tensor:
    z: Tensor = Project.apply(hidden, head.weight.detach(), sink)
    z = z if head.bias is None else z + head.bias.to(z.dtype)
    z = z if head.scale == 1 else z * head.scale
    if head.softcap == 0:
        return z
    # The cap would make -softcap of -inf, and so give mass to a column that cannot occur.
    return z.where(z.isneginf(), head.softcap * (z / head.softcap).tanh())


def watch(head: "Head", message: str) -> Callable[[], None]:
    """Gives a function that raises if the head's tensors have been written to since this call."""
    given = () if torch.compiler.is_compiling() else (head.hidden, head.weight, head.bias)
    versions = [(x, x._version) for x in given if x is not None and not x.is_inference()]

    def check() -> None:
        if any(x._version != version for x, version in versions):
            raise Error(message)

    return check


def map_rows(head: "Head", f: Callable[[Tensor, int], Tensor], chunk_rows: int) -> Tensor:
    if chunk_rows < 1:
        raise Error(f"map_logits: chunk_rows must be at least 1, but is {chunk_rows}")
    sink, check = Sink.apply(head.weight), watch(head, WRITTEN.format("the head"))

    def of_chunk(hidden: Tensor, first: int) -> Tensor:
        check()
        found = f(logits_of(head, hidden, sink), first)
        if not isinstance(found, Tensor) or found.shape != (len(hidden),):
            shape = list(found.shape) if isinstance(found, Tensor) else type(found).__name__
            raise Error(f"map_logits: the function's result is {shape}, not [{len(hidden)}]")
        return found

    chunks = enumerate(torch.atleast_2d(head.hidden).flatten(0, -2).split(chunk_rows))
    values = [checkpoint(of_chunk, x, i * chunk_rows, use_reentrant=False) for i, x in chunks]
    return torch.cat(values).view(head.hidden.shape[:-1])


def row_weights(
    like: Tensor, labels: Tensor | None, ignore_index: int, weights: Tensor | None, shift: bool
) -> Tensor:
    """One for each row of `like`, flattened, with 0 for a skipped row."""
    rows = like.shape[:-1]
    found = like.new_ones(rows, dtype=torch.promote_types(like.dtype, torch.float32))
    for name, x in {"labels": labels, "weights": weights}.items():
        if x is not None and x.shape != rows:
            raise Error(f"map_logits: {name} is {list(x.shape)}, but the rows are {list(rows)}")
    if weights is not None:
        found = weights.detach().to(found.dtype)
    if labels is not None:
        found = found.where(labels != ignore_index, 0)
    found = (pad(torch.atleast_1d(found)[..., 1:], (0, 1)) if shift else found).flatten()
    if not (found.isfinite() & (found >= 0)).all():
        raise Error("map_logits: weights must be finite and not negative")
    return found


def shared_columns(student: int, teacher: int, given: int | None) -> int:
    if given is None and student != teacher:
        raise Error(
            f"map_logits: the student has {student} columns but the teacher has {teacher}; "
            "set vocab_size to those that count"
        )
    if given is not None and not 1 <= given <= (most := min(student, teacher)):
        raise Error(f"map_logits: vocab_size is {given}, but must be in [1, {most}]")
    return given or student


def map_pair(
    student: "Head",
    teacher: "Head",
    f: Callable[[Tensor, Tensor], Tensor],
    *,
    temperature: float = 1.0,
    labels: Tensor | None = None,
    ignore_index: int = -100,
    shift: bool = False,
    weights: Tensor | None = None,
    vocab_size: int | None = None,
    reduction: str = "mean",
    divisor: float | Tensor | None = None,
    chunk_rows: int | None = None,
) -> Tensor:
    batch, other = student.hidden.shape[:-1], teacher.hidden.shape[:-1]
    if batch != other:
        raise Error(
            f"map_logits: the student's rows are {list(batch)}, the teacher's {list(other)}"
        )
    if reduction not in ("mean", "sum", "none") or (reduction != "mean" and divisor is not None):
        raise Error("map_logits: reduction is mean, sum or none, and only mean takes a divisor")
    if not 0 < temperature < torch.inf:
        raise Error(f"map_logits: temperature must be positive and finite, but is {temperature}")
    vocab = shared_columns(len(student.weight), len(teacher.weight), vocab_size)
    factors = row_weights(student.hidden, labels, ignore_index, weights, shift)
    rows = factors.nonzero()[:, 0]
    if len(rows) > 0 and divisor is not None and not 0 < divisor < torch.inf:
        raise Error(f"map_logits: divisor must be positive and finite, but is {float(divisor)}")
    own, theirs = (torch.atleast_2d(x.hidden).flatten(0, -2) for x in (student, teacher))
    check = watch(teacher, WRITTEN.format("the teacher"))

    def of_chunk(z: Tensor, first: int) -> Tensor:
        check()
        with torch.no_grad():
            t = logits_of(teacher, theirs[rows[first : first + len(z)]], teacher.weight)
        sides = z[:, :vocab], t[:, :vocab].to(z.dtype)
        return f(*(x if temperature == 1 else x / temperature for x in sides))

    if chunk_rows is None:
        chunk_rows = 1024 if own.is_cuda else 256
    values = map_rows(replace(student, hidden=own[rows]), of_chunk, chunk_rows) * factors[rows]
    if reduction == "none":
        return values.new_zeros(len(factors)).index_put((rows,), values).view(batch)
    if reduction == "sum" or len(rows) == 0:
        return values.sum()
    return values.sum() / (factors.sum() if divisor is None else divisor)
