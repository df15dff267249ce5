"""fusel.torch among PyTorch's own machinery."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from definition import draw, error, hard_rows, in_f64, logits_of, soft_rows, tensors_of
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from fusel import _core
from fusel.torch import Error, Head, TopK, cross_entropy, distill, log_probs, synchronize

on_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(37, 16)
        self.mix = torch.nn.Linear(16, 16)

    def forward(self, tokens):
        return Head(self.mix(self.embed(tokens)).tanh(), self.embed.weight)


@pytest.fixture
def model(device):
    return Tied().to(device)


@pytest.fixture
def tokens(device):
    return torch.randint(37, (3, 7), device=device)


def gradient(model, value, **options):
    grads = torch.autograd.grad(value, list(model.parameters()), **options)
    return torch.cat([grad.flatten() for grad in grads])


def exact_gradient(model, tokens):
    wide = copy.deepcopy(model).double()
    return gradient(wide, hard_rows(wide(tokens), tokens).mean())


def test_tied_weights_and_a_value_changed_in_place(model, tokens):
    loss = cross_entropy(model(tokens), tokens)
    loss.value /= 3
    assert error(gradient(model, loss.value), exact_gradient(model, tokens) / 3) < 1e-5


def test_autocast_casts_a_head_as_linear_does(device):
    student, teacher = draw("head", device, torch.float32), draw("head", device, torch.float32)
    narrow = [Head(x.hidden.bfloat16(), x.weight.bfloat16()) for x in (student, teacher)]
    with torch.autocast(device, torch.bfloat16):
        value = distill(student, teacher).value
    assert value.dtype == torch.float32
    assert value == distill(*narrow).value != distill(student, teacher).value
    value.backward()
    assert student.weight.grad.dtype == torch.float32


def test_grad_scaler_rescues_f16(device, model, tokens):
    """Unscaled, this gradient is far below the least f16."""
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler(device, 2.0**40)
    with torch.autocast(device, torch.float16):
        value = cross_entropy(model(tokens), tokens, divisor=21 * 2**32).value
    scaler.scale(value).backward()
    scaler.unscale_(optimizer)
    found = torch.cat([p.grad.flatten() for p in model.parameters()])
    assert error(found * 2**32, exact_gradient(model, tokens)) < 5e-3


def test_no_grad_frozen_sides_and_an_inference_teacher(device):
    student = draw("head", device)
    with torch.no_grad():
        assert not distill(student, student).value.requires_grad
    with torch.inference_mode():
        teacher = draw("probs", device)
    student.weight.requires_grad_(False)
    distill(student, teacher, reduction="none").value.sum().backward()
    wide = in_f64(student)
    soft_rows(wide, in_f64(teacher)).sum().backward()
    assert error(student.hidden.grad, wide.hidden.grad) < 1e-10
    assert student.weight.grad is None


@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"method": "dense"}], ids=str)
def test_retain_graph_and_checkpoint(model, tokens, options):
    def loss():
        return cross_entropy(model(tokens), tokens, **options).value.mean()

    exact, value = exact_gradient(model, tokens), loss()
    assert error(gradient(model, 3 * value, retain_graph=True), 3 * exact) < 1e-5
    assert error(gradient(model, 5 * value), 5 * exact) < 1e-5
    with pytest.raises(RuntimeError, match="a second time"):
        value.backward()
    with pytest.raises(Error, match="create_graph"):
        gradient(model, loss(), create_graph=True)
    assert error(gradient(model, checkpoint(loss, use_reentrant=False)), exact) < 1e-5


def in_forward_mode(f):
    def dual(x):
        with forward_ad.dual_level():
            return f(forward_ad.make_dual(x, torch.ones_like(x)))

    return dual


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap, in_forward_mode])
@pytest.mark.parametrize("is_argument", [False, True])
def test_other_ways_to_differentiate_are_refused(device, tokens, transform, is_argument):
    z = draw("logits", device).detach()
    for loss in (cross_entropy, lambda x, labels: log_probs(x, labels[..., None])):
        with pytest.raises(Error, match="torch.func and forward mode are not supported"):
            transform(lambda x, loss=loss: loss(x if is_argument else z, tokens))(z)


@pytest.mark.parametrize("tracer", ["make_fx", "jit.trace"])
def test_a_traced_loss_is_no_constant(device, tokens, tracer):
    if tracer == "jit.trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")

    def step(x):
        return cross_entropy(x, tokens).value + log_probs(x, tokens.clamp(0)[..., None]).values

    z = draw("logits", device)
    traced = make_fx(step)(z) if tracer == "make_fx" else torch.jit.trace(step, z)
    torch.testing.assert_close(traced(2 * z), step(2 * z))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
def test_a_trace_of_constants_serves_for_training(device, tokens):
    def step(x):
        return cross_entropy(x, tokens).value + x.mean()

    z = draw("logits", device)
    traced = torch.jit.trace(step, z.detach())
    torch.testing.assert_close(torch.autograd.grad(traced(z), z), torch.autograd.grad(step(z), z))


def test_inputs_are_held_and_watched_only_if_backward_reads_them(device, tokens):
    for reduction, held in (("mean", False), ("none", True)):
        z = draw("logits", device) * 1
        memory = weakref.ref(z.untyped_storage())
        value = cross_entropy(z, tokens, reduction=reduction).value.sum()
        z.detach().add_(1)
        del z
        gc.collect()
        assert (memory() is not None) == held
    with pytest.raises(RuntimeError, match="inplace operation"):
        value.backward()


@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"method": "dense"}], ids=str)
def test_pytorch_owns_what_is_saved(model, tokens, options):
    kept = []

    def pack(x):
        kept.append(x.detach().clone())
        return len(kept) - 1

    head = model(tokens)
    with torch.autograd.graph.saved_tensors_hooks(pack, kept.__getitem__):
        value = cross_entropy(head, tokens, **options).value.mean()
    head.hidden.detach().fill_(torch.nan)
    found = torch.autograd.grad(value, head.hidden)[0]
    again = model(tokens)
    assert (
        kept
        and error(found, torch.autograd.grad(hard_rows(again, tokens).mean(), again.hidden)[0])
        < 1e-5
    )


def test_a_failed_call_leaves_logits_whole_or_their_next_use_raises(device):
    x, top = draw("logits", device), draw("bucket", device)
    z = x * 1
    with pytest.raises(Error, match="ids has"):
        distill(z, TopK(top.ids + 37, top.logprobs), overwrite_logits=True)
        synchronize(device)
    if device == "cpu":
        assert distill(z, top, overwrite_logits=True).value == distill(x, top).value
    with pytest.raises(Error, match="turn overwrite_logits off"):
        distill(z, top, overwrite_logits=True)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_overwrite_logits(device, tokens, reduction):
    def loss(z, teacher=None):
        options = {"overwrite_logits": True, "reduction": reduction, "hard_weight": 1}
        teacher = torch.zeros_like(z) if teacher is None else teacher
        return distill(z, teacher, labels=tokens, **options).value.sum()

    x = draw("logits", device)
    (exact,) = torch.autograd.grad((soft_rows(x, 0 * x) + hard_rows(x, tokens)).sum(), x)
    z = x * 1
    (grad,) = torch.autograd.grad(2 * loss(z), z)
    assert grad.data_ptr() == z.data_ptr()
    assert error(grad, 2 * exact) < 1e-10

    for z in (x * 1, in_f64(x)):
        with pytest.raises(Error, match="turn overwrite_logits off"):
            (loss(z) + z.square().sum()).backward()
    for z in (x * 1, in_f64(x)):
        loss(z).backward(retain_graph=True)
        with pytest.raises(Error, match="turn overwrite_logits off"):
            z.sum().backward()
    z.detach().copy_(x)
    z.sum().backward()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss(x.tanh()).backward()

    z = x * 1
    loss(z[:]), loss(z, z.detach()), checkpoint(loss, z, use_reentrant=False)
    assert torch.equal(z, x)


def test_a_finished_loss_lets_go_of_overwritten_logits(device, tokens):
    z = draw("logits", device) * 1
    memory = weakref.ref(z.untyped_storage())
    loss = cross_entropy(z, tokens, overwrite_logits=True)
    del z
    loss.value.backward()
    assert memory() is None


def test_threads(device):
    student, teacher = draw("head", device), draw("bucket", device)

    def step(_):
        return torch.autograd.grad(distill(student, teacher).value, student.weight)[0]

    with ThreadPoolExecutor(4) as pool:
        grads = list(pool.map(step, range(200)))
    assert all(torch.equal(grad, grads[0]) for grad in grads)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiles_into_one_graph(device, model, reduction):
    def step(tokens, ids, logprobs, count):
        options = {"labels": tokens, "hard_weight": 0.5, "shift": True, "metrics": True}
        divisor = count if reduction == "mean" else None
        teacher = TopK(ids, logprobs)
        loss = distill(model(tokens), teacher, reduction=reduction, divisor=divisor, **options)
        return 3 * loss.value.sum(), loss.soft, loss.count, loss.correct, loss.entropy

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True)
    for length in (7, 9, 11):
        tokens = torch.randint(37, (3, length), device=device)
        inputs = tokens, *tensors_of(draw("bucket", device, rows=(3, length))), torch.tensor(length)
        own, plain = compiled(*inputs), step(*inputs)
        torch.testing.assert_close(own, plain)
        torch.testing.assert_close(gradient(model, own[0]), gradient(model, plain[0]))


@pytest.mark.parametrize("kind", ["head", "logits", "dense"])
def test_compiled_backward_recomputes_only_without_a_fused_head(model, tokens, monkeypatch, kind):
    def step():
        head = model(tokens)
        student = logits_of(head) if kind == "logits" else head
        return cross_entropy(student, tokens, method="dense" if kind == "dense" else "fused").value

    runs, gradients = [], _core.gradients
    monkeypatch.setattr(_core, "gradients", lambda *given: runs.append(1) or gradients(*given))
    torch.compiler.reset()
    value = torch.compile(step, fullgraph=True)()
    assert error(gradient(model, 3 * value), 3 * exact_gradient(model, tokens)) < 1e-5
    assert len(runs) == (kind != "head")


@on_gpu
def test_memory_is_pytorchs(device):
    head = draw("head", device, torch.bfloat16, rows=(16384,), vocab=50000, width=64)
    labels = torch.randint(50000, (16384,), device=device)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    cross_entropy(head, labels, chunk_rows=1024).value.backward()
    chunk = 1024 * 50000 * 2
    assert chunk < torch.cuda.max_memory_allocated() - before < 2.5 * chunk
    head.hidden.grad = head.weight.grad = None
    assert torch.cuda.memory_allocated() == before

    huge = Head(head.hidden[:1].expand(1 << 22, 64), head.weight)
    with pytest.raises(torch.OutOfMemoryError, match="smaller chunk_rows"):
        cross_entropy(huge, labels[:1].expand(1 << 22), chunk_rows=1 << 22)
    gc.collect()
    assert torch.cuda.memory_allocated() == before


@on_gpu
def test_runs_on_the_current_stream(device, tokens):
    x = draw("logits", device)
    exact = hard_rows(x, tokens).mean()
    (exact_grad,) = torch.autograd.grad(3 * exact, x)
    cross_entropy(x, tokens).value.backward()  # loading a kernel would wait for the GPU
    z = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        z.copy_(x.detach()).requires_grad_()
        value = cross_entropy(z, tokens).value
        (3 * value).backward()
        assert error(value, exact) < 1e-12
        assert error(z.grad, exact_grad) < 1e-10


@on_gpu
def test_bad_label_on_a_gpu_shows_in_the_next_call(device, tokens):
    z = draw("logits", device)
    assert cross_entropy(z, tokens + 37).value.isnan()
    with pytest.raises(Error, match="cross_entropy: labels has"):
        cross_entropy(z, tokens)
    assert cross_entropy(z, tokens).value.isfinite()
