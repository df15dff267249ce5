"""Puts fusel's losses under TRL's trainers, through three of TRL's private names."""

import functools
import inspect
import pkgutil
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, get_args

import torch
from torch import Tensor

from fusel.torch import Divergence, Error, Head, distill, log_probs

from ._head import in_one_dtype, whole
from ._modules import NotUnderstood, causal_model, overridden
from ._patch import on_device_of, run_to_head


class LeftToTrl(Exception):
    """Says what it is about a call that fusel cannot serve."""


#: What the last call of `patch_trl` has put in place of the trainers' JSD.
chosen = SimpleNamespace(divergence="jsd")


def patch_trl(divergence: Divergence = "jsd") -> None:
    """Makes DistillationTrainer, GKDTrainer and SFTTrainer use fusel's losses, from now on.

    DPO, GRPO and the other trainers that share SFTTrainer's fused head use them too. A call that
    fusel cannot serve stays TRL's, as does a trainer whose code has changed. Each gets a warning.

    The two that distil then minimise `divergence`, with their own `beta`. If that is not their own
    JSD, TRL cannot stand in, and those warnings are errors.
    """
    import trl

    if divergence not in get_args(Divergence):
        raise Error(f"patch_trl: {divergence!r} is none of {', '.join(get_args(Divergence))}")
    chosen.divergence = divergence

    for owner_name, name, ours in (
        ("trl.trainer.distillation_trainer", "_chunked_divergence_loss", divergence_loss),
        ("trl.trainer.utils", "_ChunkedLogProbFunction", chunked_log_probs),
        ("trl.experimental.gkd:GKDTrainer", "compute_loss", gkd_loss),
    ):
        try:
            with warnings.catch_warnings(action="ignore"):  # TRL warns of its experimental code.
                owner = pkgutil.resolve_name(owner_name)
            setattr(owner, name, replacement(getattr(owner, name), ours))
        except (ImportError, AttributeError, TypeError) as cause:
            leave_to_trl(
                ours,
                f"patch_trl: {name} stays as it is, since TRL {trl.__version__} differs from 1.20 "
                f"there: {cause}",
            )


def leave_to_trl(ours: Callable[..., Any], message: str) -> None:
    if ours is not chunked_log_probs and chosen.divergence != "jsd":
        raise Error(f"{message}; but TRL has no {chosen.divergence}")
    warnings.warn(message, stacklevel=3)


def replacement(theirs: Any, ours: Callable[..., Any]) -> Any:
    """A function that tries ours and then theirs. An autograd Function is replaced by its apply."""
    if getattr(theirs, "is_fusel", False):
        return theirs
    is_class = isinstance(theirs, type)
    found = [*inspect.signature(theirs.forward if is_class else theirs).parameters][is_class:]
    if found != [*inspect.signature(ours).parameters]:
        raise TypeError(f"its parameters are {', '.join(found)}")
    fallback = theirs.apply if is_class else theirs

    @functools.wraps(fallback)
    def either(*args: Any, **kwargs: Any) -> Any:
        try:
            return ours(*args, **kwargs)
        except LeftToTrl as cause:
            leave_to_trl(ours, f"fusel leaves this loss to TRL: {cause}")
        return fallback(*args, **kwargs)

    patched: Any = SimpleNamespace(apply=either) if is_class else either
    patched.is_fusel = True
    return patched


def head_of(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, softcap: float | None
) -> Head:
    """TRL computes in the dtype of the hidden states."""
    if hidden.device.type not in ("cpu", "cuda"):
        raise LeftToTrl(f"it is on {hidden.device}")
    if hasattr(weight, "ds_id"):
        raise LeftToTrl("ZeRO 3 has sharded its head")
    hidden, weight = in_one_dtype(hidden, whole(weight), hidden.dtype)
    return Head(hidden, weight, whole(bias), scale, softcap or 0.0)


def divergence_loss(
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Tensor | int | None = None,
    student_lm_head_bias: Tensor | None = None,
    teacher_lm_head_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """DistillationTrainer's loss, the sum of the student's entropies, and the count of tokens."""
    student = head_of(
        student_hidden_states,
        student_lm_head_weight,
        student_lm_head_bias,
        student_logit_scale,
        student_final_logit_softcapping,
    )
    teacher = head_of(
        teacher_hidden_states,
        teacher_lm_head_weight,
        teacher_lm_head_bias,
        teacher_logit_scale,
        teacher_final_logit_softcapping,
    )
    loss = distill(
        student,
        teacher,
        divergence=chosen.divergence,
        beta=beta,
        temperature=temperature,
        weights=completion_mask != 0,
        divisor=on_device_of(student, num_items_in_batch),
        metrics=True,
    )
    return loss.value, loss.soft_entropy, loss.count


def chunked_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1"),
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """The targets' log-probabilities, each of the optional `outputs`, and those of `score_ids`."""
    served = {"log_probs", "entropy", "is_top1"}
    if not final_logit_softcapping:
        served.add("mean_logits")  # Only then is the logits' mean the logit of the mean weight.
    if support_ids is not None or not served.issuperset(outputs):
        raise LeftToTrl(f"it needs {', '.join(sorted({*outputs} - served)) or 'support_ids'}")
    student = head_of(hidden, weight, bias, logit_scale, final_logit_softcapping)
    ids = targets[:, None] if score_ids is None else torch.cat([targets[:, None], score_ids], 1)
    found = log_probs(student, ids, temperature=temperature, entropy="entropy" in outputs)
    return (
        found.values[:, 0],
        found.entropy,
        None,
        mean_logit(student) / temperature if "mean_logits" in outputs else None,
        found.argmax == targets if "is_top1" in outputs else None,
        None if score_ids is None else found.values[:, 1:],
    )


def mean_logit(student: Head) -> Tensor:
    with torch.no_grad():
        mean = (student.hidden * student.weight.mean(0, dtype=torch.float32)).sum(-1)
        return student.scale * (mean + (0 if student.bias is None else student.bias.float().mean()))


def from_head(model: Any, inputs: dict[str, Any], use: Callable[[Head], Any]) -> Any:
    """Calls `use` inside the model's forward, where DDP and FSDP expect its weights to be read."""
    causal = causal_model("GKDTrainer", model)
    own = causal.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        with overridden(causal, forward=own):
            _, found, _ = run_to_head("GKDTrainer", causal, lambda: own(*args, **kwargs))
        assert found is not None
        return use(found)

    with overridden(causal, forward=forward):
        return model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])


def gkd_loss(
    self: Any,
    model: Any,
    inputs: dict[str, Any],
    return_outputs: bool = False,
    num_items_in_batch: Tensor | int | None = None,
) -> Any:
    """GKDTrainer's loss. Its temperature is for sampling alone."""
    if return_outputs:
        raise LeftToTrl("the trainer asks for the logits")
    if not self.generalized_jsd_loss.__module__.startswith("trl."):
        raise LeftToTrl("the trainer has its own generalized_jsd_loss")
    if self.is_deepspeed_enabled or self.args.n_gpu > 1:
        raise LeftToTrl("it runs under DeepSpeed or DataParallel")

    def loss_of(student: Head) -> Tensor:
        labels, divisor = (on_device_of(student, x) for x in (inputs["labels"], num_items_in_batch))
        options: dict[str, Any] = {"labels": labels, "shift": True, "divisor": divisor}
        options |= {"divergence": chosen.divergence, "beta": self.beta}
        return distill(student, teacher, **options).value

    try:
        with torch.no_grad():
            teacher = from_head(self.teacher_model.eval(), inputs, lambda found: found)
        return from_head(model, inputs, loss_of)
    except NotUnderstood as cause:
        raise LeftToTrl(cause) from None
