"""A loss of one's own, against the built-in one."""

from dataclasses import replace

import pytest
import torch

from fusel.torch import Error, Head, distill, logits, map_logits


def kl(student, teacher):
    log_p = teacher.log_softmax(-1)
    return (log_p.exp() * (log_p - student.log_softmax(-1))).sum(-1)


def heads(device, dtype=torch.float64, rows=(2, 7), vocab=11):
    def draw(*shape):
        return torch.randn(shape, device=device).to(dtype).requires_grad_()

    student = Head(draw(*rows, 4), draw(vocab, 4), draw(vocab), 0.8, 3.0)
    return student, Head(draw(*rows, 6), draw(vocab, 6), draw(vocab), 0.5, 2.0)


def tensors(head):
    return head.hidden, head.weight, head.bias


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shift": True, "temperature": 2.0, "divisor": 5.0, "chunk_rows": 3},
        {"reduction": "none", "vocab_size": 9, "chunk_rows": 1},
        {"reduction": "sum", "ignore_index": 2, "labels": torch.full((2, 7), 2)},
        {"weights": torch.zeros(2, 7)},
    ],
)
def test_a_users_kl_is_the_built_in_one(device, options):
    student, teacher = heads(device)
    labels = torch.randint(9, (2, 7)).where(torch.arange(7) % 3 > 0, -100)
    given = {"labels": labels, "weights": torch.rand(2, 7)} | options
    given = {name: x.to(device) if torch.is_tensor(x) else x for name, x in given.items()}
    found, expected = map_logits(student, teacher, kl, **given), distill(student, teacher, **given)
    torch.testing.assert_close(found, expected.value)
    upstream = torch.randn_like(found)
    found.backward(upstream)
    wanted = torch.autograd.grad(expected.value, tensors(student), upstream)
    torch.testing.assert_close([x.grad for x in tensors(student)], list(wanted))
    assert all(x.grad is None for x in tensors(teacher))


def test_a_second_derivative_is_refused_and_not_left_out(device):
    student, teacher = heads(device)
    for value in (map_logits(student, teacher, kl), logits(student).square().sum()):
        with pytest.raises(Error, match="create_graph"):
            torch.autograd.grad(value, student.hidden, create_graph=True)


def test_gradcheck_reaches_what_the_function_holds(device):
    student, teacher = heads(device, rows=(5,))

    def loss(hidden, weight, bias, sharpness):
        own = Head(hidden, weight, bias, 0.8, 3.0)
        return map_logits(own, teacher, lambda z, t: kl(sharpness * z, t), chunk_rows=2)

    sharpness = torch.tensor(0.7, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(loss, (*tensors(student), sharpness))


def test_skipped_rows_are_never_computed():
    student, teacher = heads("cpu")
    counts, seen = torch.arange(14).view(2, 7) % 5 == 0, []
    poisoned = replace(student, hidden=student.hidden.where(counts[..., None], torch.nan))
    loss = map_logits(
        poisoned, teacher, lambda z, t: seen.append(len(z)) or kl(z, t), weights=counts
    )
    loss.backward()
    assert seen == [3, 3] and student.weight.grad.isfinite().all()


def test_one_head_sums_its_chunks_in_f32_and_keeps_none(device):
    student, _ = heads(device, torch.bfloat16, (2, 600), 64)
    student = Head((1 + student.hidden / 10).detach(), student.weight, scale=0.3)
    firsts, kept = [], []

    def of_rows(z, first):
        firsts.append(first)
        return z.logsumexp(1)

    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: kept.append(x.numel()) or x, lambda x: x
    ):
        found = map_logits(student, of_rows, 8)
    assert found.shape == (2, 600) and firsts == [*range(0, 1200, 8)]
    assert sum(kept) <= student.hidden.numel()
    found.sum().backward()
    wide = replace(student, hidden=student.hidden.double(), weight=student.weight.double())
    (exact,) = torch.autograd.grad(logits(wide).logsumexp(-1).sum(), wide.weight)
    assert (student.weight.grad - exact).norm() < 3e-3 * exact.norm()


def test_autocast_narrows_the_heads_as_in_distill(device):
    student, teacher = heads(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        found, expected = map_logits(student, teacher, kl), distill(student, teacher).value
    found.backward()
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)


def test_bad_calls_are_named():
    student, teacher = heads("cpu")
    wider, longer = heads("cpu", vocab=12)[1], heads("cpu", rows=(2, 8))[1]
    for given, options, cause in [
        ((wider, kl), {}, "11 columns but the teacher has 12"),
        ((teacher, kl), {"vocab_size": 12}, r"must be in \[1, 11\]"),
        ((longer, kl), {}, "rows"),
        ((replace(teacher, weight=student.weight), kl), {}, r"\[V, H\]"),
        ((teacher, lambda z, _: z), {}, r"result is \[14, 11\]"),
        ((teacher, kl), {"labels": torch.zeros(14).long()}, "labels is"),
        ((teacher, kl), {"weights": -torch.ones(2, 7)}, "not negative"),
        ((teacher, kl), {"reduction": "sum", "divisor": 2}, "divisor"),
        ((teacher, kl), {"reduction": "average"}, "reduction"),
        ((teacher, kl), {"temperature": 0}, "temperature"),
        ((teacher, kl), {"chunk_rows": 0}, "chunk_rows"),
    ]:
        with pytest.raises(Error, match=f"map_logits: .*{cause}"):
            map_logits(student, *given, **options)


@pytest.mark.parametrize("written", range(1, 6))
def test_a_write_before_backward_is_an_error(device, written):
    student, teacher = heads(device)
    loss = map_logits(student, teacher, kl)
    [*tensors(student), *tensors(teacher)][written].detach().mul_(2)
    with pytest.raises(Error, match="written to in place"):
        loss.backward()


def test_it_runs_under_the_compiler(device):
    student, teacher = heads(device)
    torch.compiler.reset()
    found = torch.compile(map_logits, backend="aot_eager")(student, teacher, kl)
    grads = [
        torch.autograd.grad(x, tensors(student)) for x in (found, distill(student, teacher).value)
    ]
    torch.testing.assert_close(*grads)
