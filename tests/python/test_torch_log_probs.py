"""log_probs and top_k against plain PyTorch."""

from dataclasses import replace

import pytest
import torch
from definition import draw, error, in_f64, logits_of, tensors_of

from fusel.torch import Error, distill, log_probs, top_k


def combined(values, entropy):
    return values.sin().sum() + entropy.square().sum()


@pytest.mark.parametrize("method", ["fused", "dense"])
@pytest.mark.parametrize("kind", ["logits", "head", "full_head"])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float64, 1e-10), (torch.bfloat16, 5e-3)])
def test_log_probs(device, kind, method, dtype, limit):
    student = draw(kind, device, dtype if method == "fused" else torch.float64)
    with torch.inference_mode():
        ids = torch.randint(-1, 30, (3, 7, 4), device=device)
    found = log_probs(student, ids, temperature=0.7, entropy=True, vocab_size=30, method=method)

    wide = in_f64(student)
    log_q = (logits_of(wide)[..., :30] / 0.7).log_softmax(-1)
    values = log_q.gather(-1, ids.clamp(min=0)) * (ids >= 0)
    entropy = -(log_q.exp() * log_q).sum(-1)
    assert max(error(found.values, values), error(found.entropy, entropy)) < min(limit, 1e-4)
    assert found.argmax.equal(log_q.argmax(-1))
    own = torch.autograd.grad(combined(found.values, found.entropy), tensors_of(student))
    exact = torch.autograd.grad(combined(values, entropy), tensors_of(wide))
    assert max(map(error, own, exact)) < limit


@pytest.mark.parametrize("kind", ["logits", "full_head"])
def test_top_k(device, kind):
    teacher = draw(kind, device)
    top = top_k(teacher, 5, temperature=2)
    exact = (logits_of(teacher) / 2).log_softmax(-1).topk(5)
    assert top.ids.equal(exact.indices) and not top.logprobs.requires_grad
    assert error(top.logprobs, exact.values) < 1e-12
    assert error(top.tail_logprob, (1 - exact.values.exp().sum(-1)).log()) < 1e-10
    assert distill(teacher, top, temperature=2).value.abs() < 1e-12


@pytest.mark.parametrize("entropy", [False, True])
def test_both_compile_into_one_graph(device, entropy):
    def step(head):
        found = log_probs(head, top_k(head, 3).ids, entropy=entropy)
        return found.values.sum() + (found.entropy.sum() if entropy else 0), found.argmax

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for rows in (7, 9):
        head = draw("head", device, torch.float32, rows=(3, rows))
        own, plain = compiled(head), step(head)
        torch.testing.assert_close(own, plain)
        grads = [torch.autograd.grad(result[0], tensors_of(head)) for result in (own, plain)]
        torch.testing.assert_close(*grads)


def test_errors_name_the_cause(device):
    head, ids = draw("head", device), torch.zeros(3, 7, 1, dtype=torch.long, device=device)
    for message, call in {
        "log_probs: ids must be a Tensor, but is list": lambda: log_probs(head, [1]),
        r"ids has shape \[3, 7\]": lambda: log_probs(head, ids[..., 0]),
        "scale must be a number": lambda: log_probs(replace(head, scale=head.weight.sum()), ids),
        r"top_k: k is 38, but must be in \[1, 37\]": lambda: top_k(head, 38),
        "k must be an integer": lambda: top_k(head, 2.5),
    }.items():
        with pytest.raises(Error, match=message):
            call()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("entropy_weight", [0, 0.5])
def test_one_id_a_row_with_an_entropy_that_is_logged_or_learnt(device, frozen, entropy_weight):
    """With this many rows, forward does a part of backward's work."""
    head = draw("head", device, torch.bfloat16, rows=(2, 80))
    head.weight.requires_grad_(not frozen)
    ids = torch.randint(30, (2, 80, 1), device=device)
    wide = in_f64(head)
    log_q = logits_of(wide).log_softmax(-1)

    def gradients(student, values, entropy):
        total = values.sin().sum() + (entropy_weight and entropy_weight * entropy.sum())
        learning = [student.hidden] if frozen else [student.hidden, student.weight]
        return torch.autograd.grad(total, learning, retain_graph=True)

    exact = gradients(wide, log_q.gather(-1, ids), -(log_q.exp() * log_q).sum(-1))
    found = log_probs(head, ids, entropy=True)
    for _ in range(2):
        assert max(map(error, gradients(head, found.values, found.entropy), exact)) < 5e-3


@pytest.mark.parametrize("compiled", [False, True])
def test_a_top_k_serves_only_its_own_temperature(compiled, device):
    def loss(z, made_at, used_at):
        return distill(z, top_k(z, 32, temperature=made_at), temperature=used_at).value

    torch.compiler.reset()
    if compiled:
        loss = torch.compile(loss, fullgraph=True, dynamic=False, backend="aot_eager")
    z = 3 * torch.randn(4, 100, device=device)
    assert abs(loss(z, 2, 2.0)) < 1e-6
    with pytest.raises(Error, match="the TopK has temperature 1, but the loss has 2"):
        loss(z, 1.0, 2.0)
