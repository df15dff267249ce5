"""fusel.torch computes what f64 PyTorch does, and names what is wrong."""

from dataclasses import astuple, replace
from typing import get_args

import pytest
import torch
from definition import draw, error, hard_rows, in_f64, logits_of, soft_rows, tensors_of

import fusel.torch
from fusel.torch import Error, Head, Probs, TopK, cross_entropy, distill

WHOLE = ["logits", "full_head", "probs", "bucket", "exact_tail", "renormalize_both"]
PAIRINGS = [
    (teacher, divergence)
    for divergence in fusel._core.divergences
    for teacher in WHOLE + ["drop", "renormalize_teacher"] * (divergence[0] in "cf")
]
LIMITS = {
    torch.float64: (1e-12, 1e-10),
    torch.float32: (1e-5, 1e-4),
    torch.bfloat16: (1e-4, 5e-3),
    torch.float16: (1e-4, 5e-3),
}


def assert_matches(value, student, exact, wide, upstream=300):
    loss_limit, gradient_limit = LIMITS[tensors_of(student)[0].dtype]
    assert error(value, exact) < loss_limit
    (value * upstream).sum().backward()
    (exact * upstream).sum().backward()
    for own, reference in zip(tensors_of(student), tensors_of(wide), strict=True):
        assert error(own.grad, reference.grad) < gradient_limit


@pytest.mark.parametrize("dtype", LIMITS, ids=str)
@pytest.mark.parametrize("kind", ["logits", "head", "full_head"])
def test_every_pairing(device, kind, dtype):
    for taught, divergence in PAIRINGS:
        for method in ["fused", "dense"] if dtype.itemsize > 2 else ["fused"]:
            student, teacher = draw(kind, device, dtype), draw(taught, device, dtype)
            labels = torch.randint(37, (3, 7), device=device)
            objective = {"divergence": divergence, "beta": 0.3, "temperature": 1.5}
            weights = {"soft_weight": 2, "hard_weight": 0.5}
            loss = distill(student, teacher, labels=labels, method=method, **objective, **weights)
            wide = in_f64(student)
            soft = soft_rows(wide, in_f64(teacher), **objective).mean()
            hard = hard_rows(wide, labels).mean()
            assert_matches(loss.value, student, 2 * soft + 0.5 * hard, wide)
            assert max(error(loss.soft, soft), error(loss.hard, hard)) < 1e-4
            assert not loss.soft.requires_grad
            assert all(x.grad is None for x in tensors_of(teacher))


@pytest.mark.parametrize("taught", ["bucket", "head"])
def test_bf16_head_at_size(device, taught):
    sizes = {"rows": (2, 300), "vocab": 5003, "width": 256}
    student, teacher = (draw(kind, device, torch.bfloat16, **sizes) for kind in ("head", taught))
    wide = in_f64(student)
    exact = soft_rows(wide, in_f64(teacher)).mean()
    assert_matches(distill(student, teacher, chunk_rows=256).value, student, exact, wide)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_row_options(device, reduction):
    student = draw("logits", device)
    labels = torch.randint(30, (3, 7), device=device).index_fill(1, torch.tensor(3).to(device), -1)
    weights = torch.rand(3, 7, device=device, dtype=torch.float64)
    options = {"ignore_index": -1, "label_smoothing": 0.1}
    rows = {"shift": True, "weights": weights, "vocab_size": 30, "reduction": reduction}
    loss = cross_entropy(student, labels.int(), z_loss=0.01, metrics=True, **options, **rows)

    wide = in_f64(student)
    z, labels, counted = wide[:, :-1, :30], labels[:, 1:], labels[:, 1:] != -1
    w = weights[:, 1:] * counted
    exact = w * (hard_rows(z, labels, **options) + 0.01 * z.logsumexp(-1) ** 2)
    padded = torch.nn.functional.pad(exact, (0, 1))
    exact = {"mean": exact.sum() / w.sum(), "sum": exact.sum(), "none": padded}[reduction]
    assert_matches(loss.value, student, exact, wide, torch.rand_like(exact))
    assert (loss.count, loss.correct) == (15, (z.argmax(-1) == labels).sum())
    assert error(loss.weight_sum, w.sum()) < 1e-12
    entropy = torch.distributions.Categorical(logits=z).entropy()
    assert error(loss.entropy, entropy[counted].sum()) < 1e-12


def test_divisor_is_a_number_or_a_tensor(device):
    student, teacher = draw("head", device), draw("logits", device)
    for divisor in (8, torch.tensor(8), torch.tensor(8.0, device=device)):
        value = distill(student, teacher, divisor=divisor).value
        assert error(value, soft_rows(student, teacher).sum() / 8) < 1e-12
    for bad in (-1.0, float("nan"), float("inf")):
        with pytest.raises(Error, match=f"divisor must be positive and finite, but is {bad:.0f}"):
            distill(student, teacher, divisor=torch.tensor(bad, device=device))
            fusel.torch.synchronize(device)


def test_a_tensor_divisor_gives_the_bits_of_a_number(device):
    labels = torch.randint(37, (3, 70), device=device)
    head = draw("head", device, torch.bfloat16, rows=(3, 70))
    losses = [cross_entropy(head, labels, divisor=x) for x in (300, labels.new_tensor(300))]
    grads = [torch.autograd.grad(loss.value, tensors_of(head)) for loss in losses]
    torch.testing.assert_close(*grads, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["fused", "dense"])
@pytest.mark.parametrize("taught", ["logits", "head", "probs", "bucket"])
def test_metrics_against_the_teacher(device, taught, method):
    teacher = draw(taught, device, rows=(90,))
    theirs = logits_of(teacher) if taught in ("logits", "head") else tensors_of(teacher)[0]
    choice = teacher.ids[:, 0] if taught == "bucket" else theirs.argmax(-1)
    z = draw("logits", device, rows=(90,)) + 4 * torch.nn.functional.one_hot(choice, 37)
    counted = torch.arange(90, device=device) % 3 > 0
    loss = distill(z, teacher, temperature=2, weights=counted, metrics=True, method=method)
    assert 0 < loss.agreement == (z.argmax(-1) == choice)[counted].sum() < 60
    entropy = torch.distributions.Categorical(logits=z / 2).entropy()
    assert error(loss.soft_entropy, entropy[counted].sum()) < 1e-12


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("taught", WHOLE)
def test_gradcheck(device, taught, reduction):
    sizes = {"rows": (3,), "vocab": 7, "width": 4}
    head, teacher = draw("full_head", device, **sizes), draw(taught, device, **sizes)
    labels = torch.tensor([2, -100, 6], device=device)

    def loss(student):
        options = {"labels": labels, "hard_weight": 0.5, "reduction": reduction}
        return distill(student, teacher, divergence="jsd", **options).value

    assert torch.autograd.gradcheck(lambda *x: loss(Head(*x, 0.7, 5)), tensors_of(head))
    assert torch.autograd.gradcheck(loss, logits_of(head).detach().requires_grad_())


def test_any_strides_and_no_rows(device):
    base = torch.randn(37, 2, 9, device=device, requires_grad=True)
    labels = torch.tensor(3, device=device).expand(4, 2)
    student, wide = base.permute(2, 1, 0)[1::2], in_f64(base)
    exact = hard_rows(wide.permute(2, 1, 0)[1::2], labels).mean()
    assert_matches(cross_entropy(student, labels).value, base, exact, wide)

    for nothing in (draw("head", device, rows=(0,)), draw("logits", device, rows=(0,))):
        loss = cross_entropy(nothing, labels[:0, 0])
        loss.value.backward()
        assert loss.value == 0
        assert not any(x.grad.any() for x in tensors_of(nothing))


def test_errors_name_the_cause(device):
    z, head, top = (draw(kind, device) for kind in ("logits", "head", "bucket"))
    labels = torch.zeros(3, 7, dtype=torch.long, device=device)
    for message, call in {
        "distill: temperature must be positive and finite, but is 0": (
            lambda: distill(z, z, temperature=0)
        ),
        "temperature must be a number, but is 'hot'": lambda: distill(z, z, temperature="hot"),
        "beta must be a number, but is tensor": lambda: distill(z, z, beta=z.mean()),
        "one of cross_entropy, forward_kl, reverse_kl, jsd, .*, but is 'kl'": (
            lambda: distill(z, z, divergence="kl")
        ),
        "tail must be one of bucket": lambda: distill(z, replace(top, tail="{}")),
        "does not allow the tail drop": (
            lambda: distill(z, replace(top, tail="drop"), divergence="jsd")
        ),
        "chunk_rows must be an integer or None": lambda: distill(head, z, chunk_rows=2.5),
        "set vocab_size": lambda: distill(head, Probs(z[..., :30])),
        r"cross_entropy: labels has shape \[21\]": lambda: cross_entropy(z, labels.flatten()),
        "labels has none of the dtypes": lambda: cross_entropy(z, labels.byte()),
        "labels must be a Tensor, but is list": lambda: cross_entropy(z, [1]),
        "must be one of Tensor, Head, but is Probs": lambda: distill(Probs(z), z),
        "TopK ids": lambda: distill(z, TopK(None, top.logprobs)),
        "the teacher must be dense.*meta": lambda: distill(z, z.to("meta")),
        "labels has 37": lambda: (cross_entropy(z, labels + 37), fusel.torch.synchronize(device)),
    }.items():
        with pytest.raises(Error, match=message):
            call()
        assert cross_entropy(z, labels).value.isfinite()


def test_the_type_hint_lists_every_divergence():
    assert list(get_args(fusel.torch.Divergence)) == fusel._core.divergences


def test_results_are_ordinary_tensors(device):
    labels = torch.zeros(3, 7, dtype=torch.long, device=device)
    with torch.no_grad():
        loss = cross_entropy(draw("logits", device), labels, metrics=True)
    torch.save(list(vars(loss).values()), "loss.pt")
    torch.testing.assert_close(tuple(torch.load("loss.pt")), astuple(loss))


def test_divisor_of_zero_is_fine_if_no_row_counts(device):
    head, labels = draw("head", device), torch.full((3, 7), -100, device=device)
    for divisor in (0, torch.tensor(0, device=device)):
        value = cross_entropy(head, labels, divisor=divisor).value
        value.backward()
        assert value == 0 and not head.weight.grad.any() and not head.hidden.grad.any()
    with pytest.raises(Error, match="divisor is 0, but 21 rows count"):
        cross_entropy(head, labels * 0, divisor=0)
