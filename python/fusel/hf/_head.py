"""From a model's output layer, with its adapters and its shards, to a Head."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial
from torch.nn import Module

from fusel.torch import Head

from ._modules import NotUnderstood, causal_model, overridden, standing_in
from ._probe import surroundings

#: The x, weight and bias of x @ weight.T + bias.
Affine = tuple[Tensor, Tensor, Tensor | None]


def head(model: Module, hidden: Tensor) -> Head:
    """The logits that `model` would compute from `hidden`, its backbone's last hidden states.

    Under FSDP or tensor parallelism, every rank must call it.

    Raises:
        Error: If the model's head is not understood, or does not give the model's own logits.
    """
    model = causal_model("head", model)
    input_scale = surroundings("head", model).input_scale
    return head_at_layer("head", model, hidden if input_scale == 1 else hidden * input_scale)


def head_at_layer(op: str, model: Any, x: Tensor) -> Head:
    """As head(), from the very input of the output layer."""
    around = surroundings(op, model)
    try:
        x, weight, bias = affine(model.get_output_embeddings(), x)
    except NotUnderstood as error:
        raise NotUnderstood(f"{op}: the head of {type(model).__name__} {error}") from None
    if around.columns is not None:
        weight, bias = weight[: around.columns], None if bias is None else bias[: around.columns]
    return Head(x, weight, bias, around.scale, around.softcap)


def whole(x: Any) -> Any:
    """Gathers a DTensor.

    Its gradient is the ranks' mean. That is FSDP's reduction, and it is right for tensor
    parallelism too, whose ranks all find the same gradient.
    """
    if not isinstance(x, DTensor):
        return x
    mesh = x.device_mesh
    gathered = x.full_tensor(grad_placements=[Partial()] * mesh.ndim)
    if gathered.requires_grad:  # Partial("avg") would be simpler, but PyTorch 2.8's gloo sums it.
        gathered.register_hook(lambda grad: grad / mesh.size())
    return gathered


def has_shards(layer: Module) -> bool:
    return any(isinstance(p, DTensor) for p in layer.parameters())


def refuse_own_hooks(layer: Module) -> None:
    """A sharded layer cannot be compared with its output, so only the hooks that shard it pass."""
    for hook in (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()):
        package = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if not package.startswith(("torch.", "transformers.", "accelerate.")):
            raise NotUnderstood("is sharded, and has a hook that may change its output")


def affine(layer: Any, x: Tensor) -> Affine:
    """What the layer would compute from x."""
    if isinstance(layer, FSDPModule) or has_shards(layer):
        refuse_own_hooks(layer)
    if not isinstance(layer, FSDPModule):
        return checked(layer, layer, x)

    # The weights of FSDP's unit exist only during its forward, and it reduces their gradients only
    # if the loss depends on what that forward returns.
    forward = layer.forward

    def copied(x: Tensor) -> Affine:
        x, weight, bias = checked(layer, forward, x)
        return x, weight.clone(), None if bias is None else bias.clone()

    with standing_in(layer, copied, hooks_of="torch.distributed.fsdp"):
        found: Affine = layer(x)
    return found


def is_peft(layer: Module, module: str, name: str) -> bool:
    """If PEFT is not imported, no layer is one of its own."""
    return (
        module in sys.modules and type(layer).forward is getattr(sys.modules[module], name).forward
    )


def read(layer: Any, x: Tensor) -> Affine:
    if type(layer).forward is torch.nn.Linear.forward:
        return linear(layer, x)
    if is_peft(layer, "peft.tuners.lora", "Linear"):
        return lora(layer, x)
    if is_peft(layer, "peft.utils", "ModulesToSaveWrapper") and hasattr(layer, "modules_to_save"):
        names = layer.active_adapters
        if layer.disable_adapters or not names or set(names) - set(layer.modules_to_save):
            return affine(layer.original_module, x)
        return affine(layer.modules_to_save[names[0]], x)
    kind = type(layer)
    raise NotUnderstood(
        f"has a {kind.__module__}.{kind.__name__}, and only nn.Linear, LoRA and modules_to_save "
        "are understood"
    )


def linear(layer: Any, x: Tensor) -> Affine:
    weight = whole(layer.weight)
    is_plain = type(weight) in (Tensor, torch.nn.Parameter) and not weight.is_meta
    if not isinstance(layer.weight, DTensor) and not is_plain:
        raise NotUnderstood("has a weight that is quantized or offloaded")
    if weight.shape != (layer.out_features, layer.in_features):
        raise NotUnderstood(
            f"has only a {list(weight.shape)} part of its weight here; under FSDP 1, call it "
            "inside the model's forward"
        )
    x, weight = in_one_dtype(whole(x).to(weight.device), weight, weight.dtype)
    return x, weight, whole(layer.bias)


def in_one_dtype(x: Tensor, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Autocast decides now, as it would for the layer, though the loss may be called outside it."""
    if torch.is_autocast_enabled(x.device.type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(x.device.type)
    return x.to(dtype), weight.to(dtype)


def lora(layer: Any, x: Tensor) -> Affine:
    """W x + s B A x is [W, B] times [x, s A x]."""
    if layer.disable_adapters and layer.merged:
        layer.unmerge()  # PEFT's forward does so too.
    hidden, weight, bias = affine(layer.base_layer, x)
    for name in () if layer.disable_adapters or layer.merged else layer.active_adapters:
        if name not in layer.lora_A:
            continue
        if name in layer.lora_variant:
            raise NotUnderstood(
                f"has a {type(layer.lora_variant[name]).__name__}, which is no plain LoRA"
            )
        down, scaling = layer.lora_A[name], layer.scaling[name]
        narrow = down(layer.lora_dropout[name](x.to(down.weight.dtype)))
        narrow, up, up_bias = affine(layer.lora_B[name], narrow)
        hidden = torch.cat([hidden, (scaling * narrow).to(hidden.dtype)], -1)
        weight = torch.cat([weight, up.to(weight.dtype)], -1)
        if up_bias is not None:
            bias = scaling * up_bias + (0 if bias is None else bias)
    return hidden, weight, bias


confirmed: WeakSet[Module] = WeakSet()


def checked(layer: Any, call: Callable[[Tensor], Tensor], x: Tensor) -> Affine:
    found = read(layer, x)
    confirm(layer, call, found[0].new_empty(4, x.shape[-1]))
    return found


@torch.compiler.disable  # type: ignore[untyped-decorator]
def confirm(layer: Any, call: Callable[[Tensor], Tensor], rows: Tensor) -> None:
    """Compares a layer once with its own output, which a hook or a new forward may have changed."""
    # A layer with sharded weights cannot be called on plain rows.
    if layer in confirmed or has_shards(layer):
        return
    with torch.no_grad(), ExitStack() as without_dropout:
        for part in layer.modules():
            without_dropout.enter_context(overridden(part, training=False))
        seeded = torch.Generator().manual_seed(0)
        rows.copy_(torch.randn(rows.shape, generator=seeded, device="cpu"))
        x, weight, bias = read(layer, rows)
        ours, own = (x @ weight.T).double() + (0 if bias is None else bias), call(rows).double()
    # The layer may round differently, to 16 bits or to TF32.
    tolerance = 2e-2 if rows.dtype.itemsize == 2 else 2e-3
    if own.shape != ours.shape or (ours - own).norm() > tolerance * own.norm():
        raise NotUnderstood(
            "does not compute what its weights say; a hook may have changed its output"
        )
    confirmed.add(layer)
