"""A whole step in PyTorch, and the floor under any step."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from step_workloads import Workload, random_model
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def cudnn_first() -> Any:
    return sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True)


def milliseconds(step: Callable[[], object], warm_ups: int, steps: int) -> float:
    """The median wall-clock time. As fusel-distill does, it waits for the GPU once a step."""
    times = []
    for _ in range(warm_ups + steps):
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[warm_ups:])


def top_k_kl(hidden: Tensor, weight: Tensor, ids: Tensor, log_p: Tensor) -> Tensor:
    logits = F.linear(hidden, weight).float()
    log_q = logits.gather(-1, ids) - logits.logsumexp(-1, keepdim=True)
    p, q = ((1 - x.exp().sum(-1)).clamp_min(1e-9) for x in (log_p, log_q))
    return ((log_p.exp() * (log_p - log_q)).sum(-1) + p * (p / q).log()).mean()


def heads_kl(hidden: Tensor, weight: Tensor, *teacher: Tensor) -> Tensor:
    log_q = F.linear(hidden, weight).float().log_softmax(-1)
    log_p = F.linear(*teacher).float().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1).mean()


def pytorch_step(work: Workload, with_fusel: bool) -> Callable[[], None]:
    """`transformers` with each layer compiled, and the loss too unless it is ours."""
    torch.compiler.reset()
    student = random_model(work.student)
    teacher = random_model(work.teacher).requires_grad_(False) if work.teacher else None
    for layer in [*student.model.layers, *(teacher.model.layers if teacher else [])]:
        layer.compile(dynamic=False)
    weights = list(student.parameters())
    masters = [weight.detach().float() for weight in weights]
    wide_grads = [torch.zeros_like(master) for master in masters]
    for master, grad in zip(masters, wide_grads, strict=True):
        master.grad = grad
    optimizer = torch.optim.AdamW(masters, lr=1e-4, fused=True)
    tokens, ids, logprobs = (x[:, :-1].contiguous().cuda() for x in work.draw())
    compiled_loss: Any = torch.compile(heads_kl if teacher else top_k_kl, dynamic=False)

    def head(model: Any) -> tuple[Tensor, Tensor]:
        return model.model(tokens, use_cache=False).last_hidden_state, model.lm_head.weight

    def loss() -> Any:
        target = head(teacher) if teacher else (ids, logprobs)
        if not with_fusel:
            return compiled_loss(*head(student), *target)
        from fusel.torch import Head, TopK, distill

        return distill(Head(*head(student)), Head(*target) if teacher else TopK(*target)).value

    def step() -> None:
        with cudnn_first():
            loss().backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        with torch.no_grad():
            torch._foreach_copy_(wide_grads, [weight.grad for weight in weights])
            optimizer.step()
            torch._foreach_copy_(weights, masters)
        student.zero_grad()

    return step


def floor_step(work: Workload) -> Callable[[], None]:
    """Only the packed GEMMs, cuDNN's attention, and 28 bytes of traffic for each weight."""
    rows = work.batch * work.length
    jobs: list[Callable[[], object]] = []
    weight_count = 0

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    def gemms(inputs: int, outputs: int, learns: bool) -> Callable[[], object]:
        x, weight, g = draw(rows, inputs), draw(outputs, inputs), draw(rows, outputs)
        return lambda: (x @ weight.T, learns and (g @ weight, g.T @ x))

    def attention(heads: int, kv_heads: int, head_dim: int, learns: bool) -> Callable[[], object]:
        g, *qkv = (
            draw(work.batch, work.length, count, head_dim).transpose(1, 2).requires_grad_(learns)
            for count in (heads, heads, kv_heads, kv_heads)
        )

        def run() -> object:
            with cudnn_first():
                y = F.scaled_dot_product_attention(
                    qkv[0], qkv[1], qkv[2], is_causal=True, enable_gqa=True
                )
            return learns and torch.autograd.grad(y, qkv, g)

        return run

    for model in filter(None, (work.teacher, work.student)):
        learns = model is work.student
        hidden, inner, heads = model.hidden_size, model.intermediate_size, model.num_attention_heads
        kv_heads, head_dim = model.num_key_value_heads, hidden // heads
        shapes = [
            (hidden, (heads + 2 * kv_heads) * head_dim),
            (hidden, hidden),
            (hidden, 2 * inner),
            (inner, hidden),
        ]
        layer = [attention(heads, kv_heads, head_dim, learns), *(gemms(*s, learns) for s in shapes)]
        jobs += [*layer * model.num_hidden_layers, gemms(hidden, model.vocab_size, learns)]
        weight_count = (
            model.num_hidden_layers * sum(a * b for a, b in shapes) + hidden * model.vocab_size
        )
    source, target = torch.zeros(2, 14 * weight_count, device="cuda", dtype=torch.uint8)

    def step() -> None:
        for job in jobs:
            job()
        target.copy_(source)

    return step
