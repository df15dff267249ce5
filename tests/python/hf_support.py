"""Tiny transformers models whose heads differ, and ways to compare them."""

import copy

import peft
import torch
import transformers as hf
from definition import error

VOCAB = 320
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 301,
    "pad_token_id": 0,
}
FAMILIES = {
    "qwen3": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 6.0},
    "cohere": {"logit_scale": 0.25},
    "phi": {},
}


def tiny(family, device="cpu", seed=0, **fields):
    torch.manual_seed(seed)
    config = hf.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | fields)
    model = hf.AutoModelForCausalLM.from_config(config)
    if getattr(model.get_output_embeddings(), "bias", None) is not None:
        torch.nn.init.normal_(model.get_output_embeddings().bias)
    return model.to(device)


def adapted(model, **fields):
    """The adapters do not start at zero, where they would change nothing."""
    fields = {"target_modules": ["lm_head", "q_proj"], "r": 3, "lora_alpha": 5} | fields
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **fields)
    return peft.get_peft_model(model, config)


def batch(device="cpu", rows=2, seed=0):
    ids = torch.randint(VOCAB, (rows, 9), generator=torch.Generator().manual_seed(seed))
    labels = ids.clone()
    labels[0, :4] = -100
    return {"input_ids": ids.to(device), "labels": labels.to(device)}


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: getattr(g, "full_tensor", g.clone)() for name, g in found.items()}


def assert_close(ours, theirs, tolerance=1e-5):
    """A gradient that is 0 but for rounding, as that of a key's bias, is left to the whole."""
    assert ours.keys() == theirs.keys()
    whole = [torch.cat([side[name].flatten() for name in ours]) for side in (ours, theirs)]
    assert error(*whole) < tolerance
    for name in ours:
        if theirs[name].norm() > 1e-2 * whole[1].norm():
            assert error(ours[name], theirs[name]) < 10 * tolerance, name


def assert_same_loss(model, ours, theirs, tolerance=1e-5):
    """Each of the two gets a copy of the model, and gives a loss."""
    found = []
    for loss_of in (ours, theirs):
        own = copy.deepcopy(model)
        torch.manual_seed(1)
        loss = loss_of(own)
        loss.backward()
        found.append((loss, gradients(own)))
    assert error(found[0][0], found[1][0]) < tolerance
    assert_close(found[0][1], found[1][1], tolerance)
