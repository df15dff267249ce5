"""Runs a model's own forward without its output layer, so that all else in it stays as it is."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from fusel import _core
from fusel.torch import Error, Head, Loss, Tail, TopK, cross_entropy, distill, logits, with_samples
from fusel.torch._chunks import watch
from fusel.torch._eager import is_traced

from ._cache import one_temperature
from ._head import head_at_layer
from ._modules import UNPATCHED, causal_model, overridden, standing_in
from ._probe import surroundings

Model = TypeVar("Model", bound=Module)

#: A patched model keeps the options of `patch` under this name.
OPTIONS = "_fusel_distill_options"
#: The fields that a TeacherCache adds to a batch.
TEACHER_FIELDS = ("ids", "logprobs", "tail_logprob", "temperature", "samples")
#: What Trainer, Accelerate and DDP ask of every output, and what needs no values.
METADATA = {getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "requires_grad")}


def patch(model: Model, *, tail: Tail = "bucket", **options: Any) -> Model:
    """Changes a model in place, and returns it. Given `labels`, its `loss` is then a fused one.

    That is the cross-entropy, or for a batch of a TeacherCache the divergence from its top-k, with
    any auxiliary loss of the model's own. Its `logits` are None, except under no_grad, where they
    are computed if they are read. Without labels it is as before.

    Args:
        tail: What becomes of the ids outside a cache's top-k.
        options: Those of `distill` for a cache's batches, such as `divergence` and `hard_weight`.

    Raises:
        Error: If the model's head or loss is not understood. The output layer may still change, so
            it is first looked at in forward.
    """
    causal = causal_model("patch", model)
    require_plain_loss(causal)
    inspect.signature(distill).bind(None, None, **options)  # A misspelt option raises here.
    vars(causal)[OPTIONS] = tail, options
    if UNPATCHED in vars(causal):
        return model
    own = type(causal).forward
    signature = inspect.signature(own)
    position = [*signature.parameters, "labels"].index("labels") - 1
    added = [name for name in TEACHER_FIELDS if name not in signature.parameters]

    # Trainer and generate() read the signature. The compiler still sees the model's own forward.
    @functools.wraps(own)
    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        cached = {name: kwargs.pop(name, None) for name in added}
        call = functools.partial(vars(self)[UNPATCHED], *args, **kwargs)
        labels = args[position] if position < len(args) else kwargs.get("labels")
        loss_of = choose_loss(self, labels is not None, **cached)
        return call() if labels is None else with_fused_loss(self, call, loss_of)

    # Trainer drops the fields of a data set that the signature does not name.
    vars(forward)["__signature__"] = with_keywords(signature, added)
    vars(causal).update({UNPATCHED: causal.forward, "forward": MethodType(forward, causal)})
    return model


def with_keywords(signature: inspect.Signature, names: list[str]) -> inspect.Signature:
    added = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in names]
    parameters = sorted([*signature.parameters.values(), *added], key=lambda p: p.kind)
    return signature.replace(parameters=parameters)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def choose_loss(
    model: Any,
    has_labels: bool,
    ids: Tensor | None = None,
    logprobs: Tensor | None = None,
    tail_logprob: Tensor | None = None,
    temperature: Tensor | float | None = None,
    samples: Tensor | None = None,
) -> Callable[..., Loss]:
    """A teacher, or options for one, are never passed over in silence."""
    tail, options = vars(model)[OPTIONS]
    if logprobs is None:
        if has_labels and model.training and (options or tail != "bucket"):
            raise Error("patch: it was given options for distilling, but the batch has no logprobs")
        return cross_entropy
    if ids is None:
        raise Error("patch: the batch has a teacher's logprobs, but not their ids")
    if not has_labels:
        raise Error(
            "patch: the batch has a teacher's logprobs, but no labels; Trainer keeps those back "
            "for a label_smoothing_factor or a compute_loss_func, which would not distil"
        )
    known = None if temperature is None else one_temperature(temperature)

    def loss_of(student: Head, **rows: Any) -> Loss:
        here = functools.partial(on_device_of, student)
        teacher = TopK(here(ids), here(logprobs), tail, here(tail_logprob), known, here(samples))
        given = {"divergence": "forward_kl", "temperature": known or 1.0, **rows, **options}
        is_forward = given["divergence"] in ("forward_kl", "cross_entropy")
        if samples is not None and tail == "bucket" and is_forward:
            # The gradient is the same, and the value unbiased.
            teacher, given["divergence"] = with_samples(teacher), "cross_entropy"
        return distill(student, teacher, **given)

    return loss_of


@torch.compiler.disable  # type: ignore[untyped-decorator]
def require_plain_loss(model: Any) -> None:
    from transformers.loss.loss_utils import ForCausalLMLoss

    if not surroundings("patch", model).plain_loss or model.loss_function is not ForCausalLMLoss:
        raise Error(
            f"patch: the loss of {type(model).__name__} is not transformers' ForCausalLMLoss of "
            "its logits; compute yours from fusel.hf.head()"
        )


class Recorder:
    """Stands in for an output layer and a loss function, and notes what they are given."""

    def __init__(self) -> None:
        self.hidden: Tensor | None = None
        self.autocast: torch.dtype | None = None
        self.loss_options: dict[str, Any] = {}

    def output_layer(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        if torch.is_autocast_enabled(hidden.device.type):
            self.autocast = torch.get_autocast_dtype(hidden.device.type)
        return hidden.new_zeros(*hidden.shape[:-1], 0)

    def loss_function(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: object,
    ) -> Tensor:
        self.loss_options = {
            "labels": labels if shift_labels is None else shift_labels,
            "shift": shift_labels is None,
            "ignore_index": ignore_index,
            "divisor": num_items_in_batch,
        }
        return logits.new_zeros((), dtype=torch.float32)


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def run_to_head(op: str, model: Any, call: Callable[[], Any]) -> tuple[Any, Head | None, Recorder]:
    """The head is None if `call` never calls the output layer, like TRL's fused forward."""
    seen = Recorder()
    with standing_in(model.get_output_embeddings(), seen.output_layer):  # noqa: SIM117
        with overridden(model, _loss_function=seen.loss_function):
            output = call()
    if seen.hidden is None:
        return output, None, seen
    # Accelerate turns autocast on inside the model's forward, which has ended by now.
    with torch.autocast(seen.hidden.device.type, seen.autocast, seen.autocast is not None):
        return output, head_at_layer(op, model, seen.hidden), seen


def on_device_of(student: Head, x: Any) -> Any:
    """A model that is split over devices may have its head on another one than its inputs."""
    return x.to(student.hidden.device) if isinstance(x, Tensor) else x


@torch.compiler.disable  # type: ignore[untyped-decorator]
def logits_of(head: Head) -> Any:
    return _core.logits(vars(head) | {"values": head.hidden})[0]


class LazyLogits(Tensor):
    """A patched model's logits under no_grad, which are computed only if something reads them.

    Trainer makes the same call whether it wants the loss alone or has a compute_metrics.
    """

    head: Head
    check: Callable[[], None]
    computed: Tensor | None

    @classmethod
    def of(cls, head: Head) -> Tensor:
        if torch.compiler.is_compiling():  # Compiled code would read the blank in their place.
            found: Tensor = logits_of(head)
            return found
        if is_traced():
            return logits(head)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # FSDP may free the gathered weights when forward ends.
            bias = None if head.bias is None else head.bias.clone()
            head = dataclasses.replace(head, weight=head.weight.clone(), bias=bias)
        dtype = torch.promote_types(head.hidden.dtype, torch.float32)
        blank = head.hidden.new_full((), torch.nan, dtype=dtype)
        lazy = blank.expand(*head.hidden.shape[:-1], len(head.weight)).as_subclass(cls)
        lazy.head, lazy.computed = head, None
        lazy.check = watch(
            head, "patch: the weights have changed since forward; read its logits sooner"
        )
        return lazy

    def compute(self) -> Tensor:
        if self.computed is None:
            self.check()
            self.computed = logits_of(self.head)
        return self.computed

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func not in METADATA:
            args, kwargs = tree_map_only(cls, cls.compute, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def with_fused_loss(model: Any, call: Callable[[], Any], loss_of: Callable[..., Loss]) -> Any:
    require_plain_loss(model)
    output, student, seen = run_to_head("patch", model, call)
    if student is None:
        return output
    options = {name: on_device_of(student, x) for name, x in seen.loss_options.items()}
    # transformers takes shift_labels in any shape that has one for each row.
    options["labels"] = options["labels"].reshape(student.hidden.shape[:-1])
    loss = loss_of(student, **options).value
    logits = None if torch.is_grad_enabled() else LazyLogits.of(student)
    # The model's own loss now holds only what it adds to the cross-entropy, such as an MoE's term.
    if isinstance(output, tuple):
        return loss + output[0].to(loss.device), logits, *output[2:]
    return dataclasses.replace(output, loss=loss + output.loss.to(loss.device), logits=logits)
