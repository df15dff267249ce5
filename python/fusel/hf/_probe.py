"""Measures what a model does around its output layer.

Families name their scale and their cap in many ways, and one name may multiply in one family and
divide in the next. So no config field is read. The model's own forward runs on the CPU, with stubs
for its backbone and its output layer that give known values, and its logits tell the rest.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ._modules import UNPATCHED, NotUnderstood, overridden, standing_in

#: The first is too small for a cap to bend it, and the last is large enough to reach any cap.
MAGNITUDES = [2.0**power for power in (-30, -3, 0, 2, 4, 5, 6, 8, 11, 40)]
STUB_LOSS = 0.25
PROBING = "_fusel_probing"
Forward = Callable[..., Any]


@dataclass(frozen=True)
class Surroundings:
    """The logits are cap(scale * layer(input_scale * hidden)), cut to `columns`."""

    input_scale: float
    scale: float
    softcap: float
    columns: int | None
    #: Whether the model's loss is its loss_function of just those logits.
    plain_loss: bool


class BackboneOutput:
    """Has the hidden states, and None for every other field."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


def close(found: Tensor, expected: Tensor) -> bool:
    """Some models round their logits to f32."""
    return found.shape == expected.shape and bool(
        found.double().allclose(expected, rtol=1e-6, atol=0)
    )


def ratio(found: Tensor, given: Tensor) -> float:
    """Rounding must not hide a factor of 1, for which the losses have faster paths."""
    factor = found.flatten()[0].item() / given.flatten()[0].item()
    return 1.0 if abs(factor - 1) < 1e-6 else factor


def run_with_stubs(
    model: Any, forward: Forward, hidden: Tensor, raw: Tensor, **given: Tensor
) -> tuple[Any, list[Tensor]]:
    """The model's output, and the inputs that its output layer was called with."""
    from transformers import PreTrainedModel

    layer, inputs = model.get_output_embeddings(), []

    def output_layer(x: Tensor) -> Tensor:
        inputs.append(x)
        return raw.clone()

    options = {"return_dict": True, "input_ids": torch.zeros(raw.shape[:-1], device="cpu").long()}
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        options["output_router_logits"] = False
    with ExitStack() as stubs:
        for part in model.modules():
            is_backbone = isinstance(part, PreTrainedModel) or part is model.base_model
            if is_backbone and layer not in part.modules():
                stubs.enter_context(standing_in(part, lambda *_, **__: BackboneOutput(hidden)))
        stubs.enter_context(standing_in(layer, output_layer))
        return forward(**options, **given), inputs


def has_plain_loss(
    model: Any, forward: Forward, hidden: Tensor, raw: Tensor, expected: Tensor
) -> bool:
    scored = []

    def loss_function(logits: Tensor, *_: object, **__: object) -> Tensor:
        scored.append(logits)
        return raw.new_tensor(STUB_LOSS)

    with overridden(model, _loss_function=loss_function):
        labels = raw.new_zeros(raw.shape[:-1], dtype=torch.int64)
        output, _ = run_with_stubs(model, forward, hidden, raw, labels=labels)
    return len(scored) == 1 and close(scored[0], expected) and output.loss.item() == STUB_LOSS


def measure(model: Any, forward: Forward) -> Surroundings:
    layer = model.get_output_embeddings()
    magnitudes = torch.tensor(MAGNITUDES, dtype=torch.float64, device="cpu")[None, :, None]
    column = torch.arange(layer.out_features, device="cpu").double()
    raw = magnitudes * (1 + column / len(column)) * (-1) ** column
    # A model may round these to 16 bits, which powers of two survive.
    hidden = magnitudes.new_tensor([1, -2]).repeat(1, len(MAGNITUDES), layer.in_features)
    hidden = hidden[..., : layer.in_features]

    output, inputs = run_with_stubs(model, forward, hidden, raw)
    if len(inputs) != 1:
        raise NotUnderstood(f"it calls its output layer {len(inputs)} times")
    input_scale = ratio(inputs[0], hidden)
    if not close(inputs[0], input_scale * hidden):
        raise NotUnderstood("it changes the hidden states before its output layer")

    logits, scale = output.logits, ratio(output.logits, raw)
    expected = scale * raw[..., : logits.shape[-1]]
    largest = abs(logits[0, -1, 0].item())
    softcap = largest if largest < abs(scale) * MAGNITUDES[-1] / 2 else 0.0
    if softcap:
        expected = softcap * torch.tanh(expected / softcap)
    if not close(logits, expected):
        raise NotUnderstood("it does more to its logits than scale and cap them")
    columns = logits.shape[-1] if logits.shape != raw.shape else None
    plain_loss = has_plain_loss(model, forward, hidden, raw, expected)
    return Surroundings(input_scale, scale, softcap, columns, plain_loss)


def is_running(forward: Forward) -> bool:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return any(call.frame.f_code is code for call in inspect.stack(context=0))


def measure_own_forward(model: Any) -> Surroundings:
    """A forward that calls head() may form no logits. The one that it overrides then does."""
    inherited = [
        vars(c)["forward"].__get__(model) for c in type(model).mro() if "forward" in vars(c)
    ]
    *forwards, last = vars(model).get(UNPATCHED, model.forward), *inherited
    for forward in forwards:
        try:
            return measure(model, forward)
        except Exception as error:
            if isinstance(error, NotUnderstood) or not is_running(forward):
                raise
    return measure(model, last)


measured: WeakKeyDictionary[Any, tuple[list[float], Surroundings]] = WeakKeyDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def surroundings(op: str, model: Any) -> Surroundings:
    """They are measured once, and again if a number in the config has changed."""
    if PROBING in vars(model):
        raise RecursionError("its forward calls head()")
    numbers = [x for x in vars(model.config.get_text_config()).values() if type(x) in (int, float)]
    if model not in measured or measured[model][0] != numbers:
        try:
            with torch.no_grad(), overridden(model, **{PROBING: True}):
                measured[model] = numbers, measure_own_forward(model)
        except Exception as error:  # A forward that needs more than the stubs may raise anything.
            name = type(model).__name__
            raise NotUnderstood(f"{op}: the head of {name} is not understood: {error}") from error
    return measured[model][1]
