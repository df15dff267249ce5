"""A loss as a pair of operators, which torch.compile keeps in one graph with the model.

The compiler owns all memory, so backward cannot scale a saved gradient in place as it does in eager
mode. A head's gradients are small, so they are formed in forward and scaled by an ordinary
multiplication. That of logits is as large as they are, so backward forms it from the inputs.
"""

from typing import Any

import torch
from torch import Tensor

from fusel import _core

from ._eager import LOSS_FIELDS, refuse_create_graph

STUDENT = ("values", "weight", "bias")
TENSORS = (
    *STUDENT,
    *("teacher_values", "teacher_weight", "teacher_bias", "ids", "tail_logprob"),
    *("labels", "weights", "divisor_tensor"),
)
#: The other fields of a call, by their types in a schema. A field that is None is left out.
OPTIONS = {
    "bool": "wants_values wants_weight wants_bias shift metrics",
    "str": "teacher tail divergence reduction method",
    "int": "ignore_index vocab_size chunk_rows",
    "float": "scale softcap teacher_scale teacher_softcap beta temperature soft_weight hard_weight "
    "label_smoothing z_loss divisor",
}
FIELDS = dict.fromkeys(TENSORS, "Tensor") | {
    name: kind for kind, names in OPTIONS.items() for name in names.split()
}
PARAMETERS = ", ".join(f"{kind}? {name}" for name, kind in FIELDS.items())


def parse(arguments: tuple[Any, ...]) -> dict[str, Any]:
    return {name: x for name, x in zip(FIELDS, arguments, strict=True) if x is not None}


def learning(fields: dict[str, Any]) -> list[str]:
    return [name for name in STUDENT if fields.get(f"wants_{name}")]


def formed_in_forward(fields: dict[str, Any]) -> dict[str, torch.dtype]:
    """The gradients that forward gives for an upstream of 1, with their dtypes."""
    dtype = fields["values"].dtype
    early = fields["method"] == "fused" and fields["reduction"] != "none" and dtype != torch.float16
    if not early or "weight" not in fields:
        return {}
    # A small gradient stays in f32, since two roundings of few elements would not average out.
    wide = torch.promote_types(dtype, torch.float32)
    return {
        name: wide if fields[name].numel() <= 1 << 20 else fields[name].dtype
        for name in learning(fields)
    }


def forward(*arguments: Any) -> list[Tensor]:
    fields = parse(arguments)
    if dtypes := formed_in_forward(fields):
        results = _core.forward_with_gradients(fields)
    else:
        results = _core.forward(fields | {f"wants_{name}": False for name in STUDENT})[0]
    grads = dict(zip(STUDENT, results[LOSS_FIELDS:], strict=False))
    loss = [x for x in results[:LOSS_FIELDS] if x is not None]
    return [*loss, *(grads[name].to(dtype) for name, dtype in dtypes.items())]


def forward_shapes(*arguments: Any) -> list[Tensor]:
    fields = parse(arguments)
    values = fields["values"]
    real = torch.promote_types(values.dtype, torch.float32)
    shape = values.shape[:-1] if fields["reduction"] == "none" else ()
    terms = [(shape, real)] * 3 + [((), torch.int64), ((), real)] * (1 + fields["metrics"])
    grads = [(fields[name].shape, dtype) for name, dtype in formed_in_forward(fields).items()]
    return [values.new_empty(shape, dtype=dtype) for shape, dtype in terms + grads]


def backward(upstream: Tensor, *arguments: Any) -> list[Tensor]:
    fields = parse(arguments)
    grads = dict(zip(STUDENT, _core.gradients(fields, upstream), strict=True))
    return [grads[name].to(fields[name].dtype) for name in learning(fields)]


def backward_shapes(upstream: Tensor, *arguments: Any) -> list[Tensor]:
    fields = parse(arguments)
    return [fields[name].new_empty(fields[name].shape) for name in learning(fields)]


def remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    fields = parse(inputs)
    ctx.learning, ctx.options = learning(fields), inputs[len(TENSORS) :]
    ctx.formed = len(formed_in_forward(fields))
    ctx.save_for_backward(*(output[-ctx.formed :] if ctx.formed else inputs[: len(TENSORS)]))
    ctx.mark_non_differentiable(*output[1:])


def differentiate(ctx: Any, upstreams: list[Tensor]) -> tuple[Tensor | None, ...]:
    refuse_create_graph()
    if ctx.formed:
        # A skipped row's zeros must stay zero even if the upstream is not finite.
        wide = (unit.to(upstreams[0].dtype) for unit in ctx.saved_tensors)
        found = [torch.where(unit == 0, unit, unit * upstreams[0]) for unit in wide]
    else:
        found = torch.ops.fusel.loss_backward(upstreams[0], *ctx.saved_tensors, *ctx.options)
    grads = dict(zip(ctx.learning, found, strict=True))
    return tuple(grads.get(name) for name in FIELDS)


for name, leading, real, fake in (
    ("fusel::loss", "", forward, forward_shapes),
    ("fusel::loss_backward", "Tensor upstream, ", backward, backward_shapes),
):
    # A loss on a head waits for the GPU, which a CUDA graph cannot.
    tags = (torch.Tag.cudagraph_unsafe,)
    torch.library.define(name, f"({leading}{PARAMETERS}) -> Tensor[]", tags=tags)
    torch.library.impl(name, "default", real)
    torch.library.register_fake(name, fake)
torch.library.register_autograd("fusel::loss", differentiate, setup_context=remember)


def loss(fields: dict[str, Any]) -> list[Any]:
    """Returns the fields of Loss."""
    results = torch.ops.fusel.loss(*[fields.get(name) for name in FIELDS])
    return list(results[: LOSS_FIELDS if fields["metrics"] else LOSS_FIELDS - 2])
