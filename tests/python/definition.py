"""The losses in plain PyTorch, for f64 inputs, and ways to compare with them."""

from dataclasses import fields, is_dataclass, replace

import torch
import torch.nn.functional as F

from fusel.torch import Head, Probs, TopK


def logits_of(side):
    if not isinstance(side, Head):
        return side
    z = side.scale * F.linear(side.hidden, side.weight, side.bias)
    return side.softcap * torch.tanh(z / side.softcap) if side.softcap else z


def bins(q, top):
    p, own = top.logprobs.exp(), q.gather(-1, top.ids)
    if top.tail == "bucket":
        given = top.tail_logprob
        rest = 1 - p.sum(-1) if given is None else given.exp()
        p = torch.cat([p, rest[..., None]], -1)
        own = torch.cat([own, 1 - own.sum(-1, keepdim=True)], -1)
    if top.tail != "drop":
        p = p / p.sum(-1, keepdim=True)
    return p, own / own.sum(-1, keepdim=True) if top.tail == "renormalize_both" else own


def soft_rows(student, teacher, divergence="forward_kl", beta=0.5, temperature=1):
    q = (logits_of(student) / temperature).softmax(-1)
    if isinstance(teacher, TopK):
        p, q = bins(q, teacher)
    elif isinstance(teacher, Probs):
        p = teacher.values
        p = p if divergence in ("cross_entropy", "forward_kl") else p / p.sum(-1, keepdim=True)
    else:
        p = (logits_of(teacher) / temperature).softmax(-1)
    p = p.detach()
    m = beta * p + (1 - beta) * q
    return {
        "cross_entropy": -p * q.log(),
        "forward_kl": p * (p / q).log(),
        "reverse_kl": q * (q / p).log(),
        "jsd": beta * p * (p / m).log() + (1 - beta) * q * (q / m).log(),
        "total_variation": (p - q).abs() / 2,
        "skew_forward_kl": p * (p / m).log(),
        "skew_reverse_kl": q * (q / m).log(),
    }[divergence].sum(-1)


def hard_rows(student, labels, **options):
    z = logits_of(student)
    rows = F.cross_entropy(z.flatten(0, -2), labels.flatten(), reduction="none", **options)
    return rows.view(labels.shape)


def tensors_of(side):
    found = [getattr(side, f.name) for f in fields(side)] if is_dataclass(side) else [side]
    return [x for x in found if isinstance(x, torch.Tensor)]


def in_f64(side):
    """A copy whose tensors are new leaves."""
    if is_dataclass(side):
        return replace(side, **{f.name: in_f64(getattr(side, f.name)) for f in fields(side)})
    if isinstance(side, torch.Tensor) and side.is_floating_point():
        return side.detach().double().clone().requires_grad_(side.requires_grad)
    return side


def error(actual, exact):
    return ((actual.detach().double() - exact.detach()).norm() / exact.detach().norm()).item()


def draw(kind, device, dtype=torch.float64, rows=(3, 7), vocab=37, width=16):
    def normal(*shape, deviation=1):
        return (deviation * torch.randn(*shape, device=device)).to(dtype)

    if kind == "head":
        hidden, weight = normal(*rows, width), normal(vocab, width, deviation=2 / width**0.5)
        return Head(hidden.requires_grad_(), weight.requires_grad_())
    if kind == "full_head":
        bias = normal(vocab).requires_grad_()
        return replace(draw("head", device, dtype, rows, vocab), bias=bias, scale=0.7, softcap=5)
    logits = normal(*rows, vocab, deviation=2)
    if kind == "logits":
        return logits.requires_grad_()
    log_p = logits.double().log_softmax(-1)
    if kind == "probs":
        return Probs(log_p.exp().to(dtype))
    top = log_p.topk(5)
    rest = (1 - top.values.exp().sum(-1)).log() - 0.5  # not what the ids alone would imply
    if kind == "exact_tail":
        return TopK(top.indices, top.values, tail_logprob=rest)
    return TopK(top.indices, top.values, kind)
