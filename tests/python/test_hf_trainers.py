"""With fusel under it, each trainer reaches the weights and logs the metrics of the stock one."""

import collections
import typing

import pytest
import torch
import transformers as hf
import trl
from datasets import Dataset
from hf_support import FAMILIES, VOCAB, adapted, assert_close, tiny
from models import chat, save_chat_tokenizer
from trl.experimental.gkd import GKDConfig, GKDTrainer
from trl.trainer import distillation_trainer, utils

import fusel.torch
from fusel.hf import patch, patch_trl

pytestmark = pytest.mark.usefixtures("one_gpu")

HOOKS = [
    (distillation_trainer, "_chunked_divergence_loss"),
    (utils, "_ChunkedLogProbFunction"),
    (GKDTrainer, "compute_loss"),
]
TURNS = [chat(f"Line {i}", "page of the café " * (1 + i % 4)) for i in range(12)]
METRICS = {"loss", "grad_norm", "entropy", "mean_token_accuracy", "logits/chosen", "eval_loss"}


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Counts the calls of our losses, and takes the patch off again."""
    counts = collections.Counter()
    for owner, name in HOOKS:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    for module, name in (("_patch", "cross_entropy"), ("_trl", "distill"), ("_trl", "log_probs")):

        def counted(*args, loss=name, **kwargs):
            counts[loss] += 1
            return getattr(fusel.torch, loss)(*args, **kwargs)

        monkeypatch.setattr(f"fusel.hf.{module}.{name}", counted)
    return counts


def settings(device):
    """Three steps of two batches. Adam would hide a gradient's scale, and so would clipping."""
    return {
        "output_dir": "out",
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.05,
        "max_grad_norm": 0,
        "logging_steps": 1,
        "bf16": False,
        "use_cpu": device == "cpu",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def common(records):
    data = Dataset.from_list(records)
    tokenizer = save_chat_tokenizer("tokenizer")
    tokenizer.pad_token = tokenizer.bos_token
    return {"train_dataset": data, "eval_dataset": data, "processing_class": tokenizer}


def plain(model, device, **fields):
    ids = torch.randint(VOCAB, (12, 9), generator=torch.Generator().manual_seed(0))
    records = [
        {"input_ids": x, "labels": x.where(x > 40 * (i % 5), -100)} for i, x in enumerate(ids)
    ]
    data = Dataset.from_list(records)
    args = hf.TrainingArguments(**settings(device) | fields)
    return hf.Trainer(model, args, train_dataset=data, eval_dataset=data)


def sft(model, device):
    records = [{"prompt": turns[:1], "completion": turns[1:]} for turns in TURNS]
    return trl.SFTTrainer(model, trl.SFTConfig(**settings(device)), **common(records))


def dpo(model, device):
    records = [{"prompt": t[:1], "chosen": t[1:], "rejected": chat("", "No.")[1:]} for t in TURNS]
    args = trl.DPOConfig(**settings(device))
    return trl.DPOTrainer(model, tiny("qwen3", seed=1), args, **common(records))


def teacher_of(model):
    return tiny(model.config.model_type, seed=1, hidden_size=48)


def distillation(model, device, beta=0.3):
    own = {"beta": beta, "temperature": 1.5, "max_completion_length": 6}
    args = trl.DistillationConfig(**settings(device), **own)
    records = [{"prompt": turns[:1]} for turns in TURNS]
    return trl.DistillationTrainer(model, teacher_of(model), args, **common(records))


def gkd(model, device, trainer=GKDTrainer):
    args = GKDConfig(**settings(device), beta=0.3, lmbda=0.5, temperature=0.8, max_new_tokens=6)
    records = [{"messages": turns} for turns in TURNS]
    return trainer(model, teacher_of(model), args, **common(records))


def run(make, model, device):
    """The changes of the weights, and the metrics."""
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    trainer = make(model, device)
    trainer.train()
    trainer.evaluate()
    metrics = {
        (key, line["step"]): value
        for line in trainer.state.log_history
        for key, value in line.items()
        if key in METRICS
    }
    return {name: p.detach().cpu() - before[name] for name, p in model.named_parameters()}, metrics


def assert_as_stock(make, new_model, device, calls):
    stock_changes, stock_metrics = run(make, new_model(), device)
    assert not calls
    patch_trl()
    changes, metrics = run(make, patch(new_model()), device)
    assert_close(changes, stock_changes, 2e-4)
    assert metrics == pytest.approx(stock_metrics, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("make", "loss"),
    [(plain, "cross_entropy"), (sft, "log_probs"), (distillation, "distill"), (gkd, "distill")],
)
def test_trainers(make, loss, family, device, calls):
    assert_as_stock(make, lambda: tiny(family), device, calls)
    assert calls.keys() == {loss}
    assert calls[loss] == 6 + 2  # There are six batches to train on, and two to evaluate.


@pytest.mark.parametrize("family", ["gemma2", "phi"])
@pytest.mark.parametrize("preprocess", [None, lambda logits, _: logits.argmax(-1, keepdim=True)])
def test_compute_metrics_gets_the_logits(family, preprocess, device):
    def evaluated(model):
        trainer = plain(model, device)
        trainer.preprocess_logits_for_metrics = preprocess
        trainer.compute_metrics = lambda found: {"best": found.predictions.argmax(-1).mean()}
        found = trainer.predict(trainer.eval_dataset)
        return found.predictions, trainer.evaluate()["eval_best"], found.metrics["test_loss"]

    torch.testing.assert_close(
        evaluated(patch(tiny(family))), evaluated(tiny(family)), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("bf16", [False, True])
def test_an_evaluation_of_the_loss_alone_forms_no_logits(bf16, device, monkeypatch):
    monkeypatch.delattr("fusel._core.logits")
    trainer = plain(patch(tiny("qwen3")), device, bf16=bf16)
    assert trainer.evaluate()["eval_loss"] > 1


@pytest.mark.parametrize("beta", [0.0, 1.0])
def test_the_ends_of_beta_are_the_two_kls(beta, calls):
    assert_as_stock(lambda *x: distillation(*x, beta), lambda: tiny("qwen3"), "cpu", calls)
    assert calls["distill"] == 8


@pytest.mark.parametrize("make", [distillation, gkd])
def test_another_divergence_takes_the_place_of_jsd(make, monkeypatch):
    def losses(divergence):
        patch_trl(divergence)
        return run(make, tiny("qwen3"), "cpu")[1]["loss", 1]

    monkeypatch.setattr("fusel.hf._trl.chosen.divergence", "jsd")
    found = {name: losses(name) for name in typing.get_args(fusel.torch.Divergence)}
    assert len(set(found.values())) == len(found)
    mixed = 0.3 * found["skew_forward_kl"] + 0.7 * found["skew_reverse_kl"]
    assert mixed == pytest.approx(found["jsd"], rel=1e-3)
    with pytest.raises(fusel.torch.Error, match="'kl' is none of"):
        patch_trl("kl")
    trainer = gkd(tiny("qwen3"), "cpu")
    with pytest.raises(fusel.torch.Error, match="asks for the logits; but TRL has no skew"):
        trainer.compute_loss(trainer.model, {}, return_outputs=True)


@pytest.mark.parametrize("make", [plain, sft, distillation, gkd])
def test_lora(make, calls):
    """TRL itself refuses an adapter on the head."""
    targets = ["q_proj", "lm_head"] if make is plain else ["q_proj"]
    assert_as_stock(make, lambda: adapted(tiny("phi"), target_modules=targets), "cpu", calls)
    assert calls.total() == 8


def test_dpo_shares_the_hook(calls):
    assert_as_stock(dpo, lambda: tiny("phi"), "cpu", calls)
    assert calls["log_probs"] == 16


def test_other_ids_are_scored_and_a_support_is_left_to_trl(calls):
    torch.manual_seed(0)
    hidden, weight, ids = torch.randn(5, 8), torch.randn(30, 8), torch.randint(30, (5, 3))
    given = hidden, weight, None, ids[:, 0], 0.7, 16, 3.0, 0.5
    scored = *given, ("entropy",), None, ids.where(ids > 5, -1)
    left = [(*given, (), ids, None), (*given, ("mean_logits", "log_sum_sq_probs"), None, None)]
    stock = [utils._ChunkedLogProbFunction.apply(*call) for call in (scored, *left)]
    patch_trl()
    patch_trl()
    torch.testing.assert_close(utils._ChunkedLogProbFunction.apply(*scored), stock[0])
    for call, expected in zip(left, stock[1:], strict=True):
        with pytest.warns(UserWarning, match="leaves this loss to TRL: it needs") as warned:
            torch.testing.assert_close(utils._ChunkedLogProbFunction.apply(*call), expected)
        assert len(warned) == 1
    assert calls == {"log_probs": 1}


def test_gkd_keeps_a_users_own_loss_and_a_head_that_is_not_understood(calls):
    class Doubling(GKDTrainer):
        @staticmethod
        def generalized_jsd_loss(**given):
            return 2 * GKDTrainer.generalized_jsd_loss(**given)

    def hooked():
        model = tiny("qwen3")
        model.lm_head.register_forward_hook(lambda *given: given[-1] * 2)
        return model

    with pytest.warns(UserWarning, match="its own generalized_jsd_loss"):
        assert_as_stock(lambda *x: gkd(*x, Doubling), lambda: tiny("qwen3"), "cpu", calls)
    with pytest.warns(UserWarning, match="a hook may have changed"):
        run(gkd, hooked(), "cpu")
    assert not calls


def test_a_hook_that_has_changed_is_named_with_the_version_and_left(monkeypatch):
    def changed(student, teacher):
        pass

    monkeypatch.setattr(distillation_trainer, "_chunked_divergence_loss", changed)
    monkeypatch.delattr(utils, "_ChunkedLogProbFunction")
    with pytest.warns(UserWarning, match=f"TRL {trl.__version__} differs") as warned:
        patch_trl()
    assert "its parameters are student, teacher" in str(warned[0].message)
    assert "_ChunkedLogProbFunction" in str(warned[1].message)
    assert distillation_trainer._chunked_divergence_loss is changed
    assert GKDTrainer.compute_loss.is_fusel
