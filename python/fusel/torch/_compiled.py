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
from ._schema import STUDENT, WANTS_NOTHING, Fields, Schema, gradient_shapes, learning, wanted

SCHEMA = Schema(
    (
        *STUDENT,
        *("teacher_values", "teacher_weight", "teacher_bias", "ids", "tail_logprob"),
        *("labels", "weights", "divisor_tensor"),
    ),
    {
        "bool": "shift metrics",
        "str": "teacher tail divergence reduction method",
        "int": "ignore_index vocab_size chunk_rows",
        "float": "scale softcap teacher_scale teacher_softcap beta temperature soft_weight "
        "hard_weight label_smoothing z_loss divisor teacher_temperature",
    },
)


def formed_in_forward(fields: Fields) -> dict[str, torch.dtype]:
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


def forward(fields: Fields) -> list[Tensor]:
    if dtypes := formed_in_forward(fields):
        results = _core.forward_with_gradients(fields)
    else:
        results = _core.forward(fields | WANTS_NOTHING)[0]
    grads = dict(zip(STUDENT, results[LOSS_FIELDS:], strict=False))
    loss = [x for x in results[:LOSS_FIELDS] if x is not None]
    return [*loss, *(grads[name].to(dtype) for name, dtype in dtypes.items())]


def forward_shapes(fields: Fields) -> list[Tensor]:
    values = fields["values"]
    real = torch.promote_types(values.dtype, torch.float32)
    shape = values.shape[:-1] if fields["reduction"] == "none" else ()
    terms = [(shape, real)] * 3 + [((), torch.int64), ((), real)] * (3 if fields["metrics"] else 1)
    grads = [(fields[name].shape, dtype) for name, dtype in formed_in_forward(fields).items()]
    return [values.new_empty(shape, dtype=dtype) for shape, dtype in terms + grads]


def backward(fields: Fields, upstream: Tensor) -> list[Tensor]:
    return wanted(fields, _core.gradients(fields, upstream))


def remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    fields, count = SCHEMA.parse(inputs), len(SCHEMA.tensors)
    ctx.learning, ctx.options = learning(fields), inputs[count:]
    ctx.formed = len(formed_in_forward(fields))
    ctx.save_for_backward(*(output[-ctx.formed :] if ctx.formed else inputs[:count]))
    ctx.mark_non_differentiable(*output[1:])


def differentiate(ctx: Any, upstreams: list[Tensor]) -> tuple[Tensor | None, ...]:
    refuse_create_graph()
    if ctx.formed:
        # A skipped row's zeros must stay zero even if the upstream is not finite.
        wide = (unit.to(upstreams[0].dtype) for unit in ctx.saved_tensors)
        found = [torch.where(unit == 0, unit, unit * upstreams[0]) for unit in wide]
    else:
        found = torch.ops.fusel.loss_backward(upstreams[0], *ctx.saved_tensors, *ctx.options)
    return SCHEMA.spread(ctx.learning, found)


SCHEMA.define("fusel::loss", forward, forward_shapes)
SCHEMA.define("fusel::loss_backward", backward, gradient_shapes, "Tensor upstream")
torch.library.register_autograd("fusel::loss", differentiate, setup_context=remember)


def loss(fields: Fields) -> list[Any]:
    """Returns the fields of Loss."""
    results = torch.ops.fusel.loss(*SCHEMA.flatten(fields))
    return list(results[: LOSS_FIELDS if fields["metrics"] else LOSS_FIELDS - 4])
