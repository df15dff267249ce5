"""A loss as a pair of operators, which torch.compile keeps in one graph with the model.

An operator passes on nothing but tensors. So the forward one gives out a ticket, a tensor whose
storage carries the run. If that is copied, or an input laid out anew, backward runs it again.
"""

from typing import Any

import torch
from torch import Tensor

from ._call import Run, Settings, Tensors, is_retained, refuse_create_graph

SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[bool]: "bool[]",
    str: "str",
    float: "float",
    float | None: "float?",
    int: "int",
    int | None: "int?",
    bool: "bool",
}
FIELDS = Tensors.__annotations__ | Settings.__annotations__
PARAMETERS = ", ".join(f"{SCHEMA_TYPES[kind]} {name}" for name, kind in FIELDS.items())
TENSORS = len(Tensors._fields)


def parse(arguments: tuple[Any, ...]) -> tuple[Tensors, Settings]:
    # The compiler owns the logits' memory.
    settings = Settings(*arguments[TENSORS:])._replace(overwrite_logits=False)
    return Tensors(*arguments[:TENSORS]), settings


def forward(*arguments: Any) -> list[Tensor]:
    tensors, settings = parse(arguments)
    run = Run(tensors, settings)
    # Copied, as the compiler expects each to start its own memory.
    results = [x.clone() for x in run.forward(tensors, settings) if x is not None]
    ticket = torch.empty(1, dtype=torch.uint8, device=run.device)
    vars(ticket.untyped_storage())["fusel"] = run
    return [ticket, *results]


def forward_shapes(*arguments: Any) -> list[Tensor]:
    tensors, settings = parse(arguments)
    new = tensors.values.new_empty
    real = torch.promote_types(tensors.values.dtype, torch.float32)
    shape = tensors.values.shape[:-1] if settings.reduction == "none" else ()
    totals = [new((), dtype=dtype) for dtype in (torch.int64, real) * (1 + settings.metrics)]
    return [new(1, dtype=torch.uint8), *(new(shape, dtype=real) for _ in range(3)), *totals]


def backward(upstream: Tensor, ticket: Tensor, *arguments: Any) -> list[Tensor]:
    tensors, settings = parse(arguments)
    carried = vars(ticket.untyped_storage())
    run = (carried.get if is_retained() else carried.pop)("fusel", None)
    if run is None or not run.follow((i, x) for i, x in enumerate(tensors) if x is not None):
        run = Run(tensors, settings)
        run.forward(tensors, settings)
    return [grad for grad in run.backward(upstream) if grad is not None]


def backward_shapes(upstream: Tensor, ticket: Tensor, *arguments: Any) -> list[Tensor]:
    pairs = zip(arguments, parse(arguments)[1].wanted, strict=False)
    return [x.new_empty(x.shape) for x, wanted in pairs if wanted]


def remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(output[0], *inputs[:TENSORS])
    ctx.settings = Settings(*inputs[TENSORS:])
    ctx.mark_non_differentiable(*output[2:])


def differentiate(ctx: Any, upstreams: list[Tensor]) -> tuple[Tensor | None, ...]:
    refuse_create_graph()
    found = iter(torch.ops.fusel.loss_backward(upstreams[1], *ctx.saved_tensors, *ctx.settings))
    grads = [next(found) if wanted else None for wanted in ctx.settings.wanted]
    return *grads, *[None] * (len(FIELDS) - len(grads))


for name, leading, real, fake in (
    ("fusel::loss", "", forward, forward_shapes),
    ("fusel::loss_backward", "Tensor upstream, Tensor ticket, ", backward, backward_shapes),
):
    # A loss on a head waits for the GPU, which a CUDA graph cannot.
    tags = (torch.Tag.cudagraph_unsafe,)
    torch.library.define(name, f"({leading}{PARAMETERS}) -> Tensor[]", tags=tags)
    torch.library.impl(name, "default", real)
    torch.library.register_fake(name, fake)
torch.library.register_autograd("fusel::loss", differentiate, setup_context=remember)


def loss(tensors: Tensors, settings: Settings) -> list[Tensor | None]:
    return list(torch.ops.fusel.loss(*tensors, *settings)[1:])
