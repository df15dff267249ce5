"""head() and patch() give the loss and the gradients of the model's own forward."""

import contextlib
import copy
import inspect
import subprocess
import sys

import peft
import pytest
import torch
import transformers as hf
from definition import error
from hf_support import FAMILIES, SIZES, VOCAB, adapted, assert_same_loss, batch, tiny
from torch.fx.experimental.proxy_tensor import make_fx

from fusel.hf import head, patch
from fusel.torch import Error, cross_entropy, distill

MLA = {"q_lora_rank": 8, "kv_lora_rank": 8, "num_key_value_heads": 4, "dim_model_base": 8}
EXPERTS = {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5}
MODELS = {family: (family, {}) for family in (*FAMILIES, "gpt2", "mamba")} | {
    "no cap": ("gemma2", {"final_logit_softcapping": None}),
    "a cap that random logits never feel": ("gemma2", {"final_logit_softcapping": 3000.0}),
    "scales the hidden states": ("minicpm3", MLA),
    "multiplies by Granite's divisor": ("hyperclovax", {"logits_scaling": 0.3}),
    "calls past its base model": ("opt", {"ffn_dim": 8, "word_embed_proj_dim": 16}),
}


def backbone(model):
    return (model.get_base_model() if isinstance(model, peft.PeftModel) else model).base_model


def through_head(model, inputs):
    hidden = backbone(model)(inputs["input_ids"]).last_hidden_state
    return cross_entropy(head(model, hidden), inputs["labels"], shift=True).value


def through_patch(model, inputs):
    output = patch(model)(**inputs)
    assert output.logits is None
    return output.loss


def assert_as_stock(model, way, inputs, tolerance=1e-5):
    assert_same_loss(model, lambda m: way(m, inputs), lambda m: m(**inputs).loss, tolerance)


each_way = pytest.mark.parametrize("way", [through_head, through_patch])


@each_way
@pytest.mark.parametrize("name", MODELS)
def test_families(name, way, device):
    family, fields = MODELS[name]
    assert_as_stock(tiny(family, device, **fields), way, batch(device))


def test_a_head_has_the_configs_own_numbers():
    hidden = torch.zeros(1, 32)
    heads = {family: head(tiny(family), hidden) for family in FAMILIES}
    found = {family: (h.scale, h.softcap, h.bias is not None) for family, h in heads.items()}
    assert found == {
        "qwen3": (1, 0, False),
        "gemma2": (1, 2, False),
        "granite": (1 / 6, 0, False),
        "cohere": (0.25, 0, False),
        "phi": (1, 0, True),
    }


def test_a_change_of_the_config_or_the_vocabulary_is_followed():
    model = patch(tiny("gemma2"))
    model.config.final_logit_softcapping = None
    assert head(model, torch.zeros(1, 32)).softcap == 0
    model.resize_token_embeddings(VOCAB + 8, mean_resizing=False)
    assert head(model, torch.zeros(1, 32)).weight.shape == (VOCAB + 8, 32)


def two_adapters(model):
    model = adapted(model)
    model.add_adapter("other", peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])
    return model


def merged(model):
    model = adapted(model)
    model.merge_adapter()
    return model.requires_grad_()


def saved_whole(model):
    model = adapted(model, target_modules=["q_proj"], modules_to_save=["lm_head"])
    torch.nn.init.normal_(model.lm_head.modules_to_save["default"].weight, std=0.2)
    return model


ADAPTERS = {
    "lora": adapted,
    "dropout, bias and rslora": lambda m: adapted(
        m, lora_dropout=0.3, lora_bias=True, use_rslora=True
    ),
    "two": two_adapters,
    "merged": merged,
    "modules_to_save": saved_whole,
}


@each_way
@pytest.mark.parametrize("family", ["phi", "gemma2"])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_adapters(kind, family, way, device):
    model = ADAPTERS[kind](tiny(family, device, tie_word_embeddings=False)).train()
    assert_as_stock(model, way, batch(device))


@pytest.mark.parametrize("kind", ["lora", "merged", "modules_to_save"])
def test_adapters_may_come_after_the_patch_and_be_turned_off(kind):
    stock, model = tiny("phi"), ADAPTERS[kind](patch(tiny("phi")))
    with model.disable_adapter():
        assert error(model(**batch()).loss, stock(**batch()).loss) < 1e-5
    assert error(model(**batch()).loss, stock(**batch()).loss) > 1e-3


def test_an_f32_head_under_16_bit_states_stays_f32(device):
    model = tiny("granite", device).bfloat16()
    model.lm_head.float().register_forward_pre_hook(lambda _, x: x[0].float())
    assert head(model, torch.zeros(1, 32, device=device).bfloat16()).hidden.dtype == torch.float32
    for way in (through_head, through_patch):
        assert_as_stock(model, way, batch(device), tolerance=4e-3)


def test_the_head_takes_the_autocast_that_is_inside_forward(device, monkeypatch):
    model, seen = tiny("qwen3", device), []
    model.forward = torch.autocast(device, torch.bfloat16)(model.forward)

    def spy(student, **options):
        seen.append(student.weight.dtype)
        return cross_entropy(student, **options)

    monkeypatch.setattr("fusel.hf._patch.cross_entropy", spy)
    stock = model(**batch(device)).loss
    assert error(patch(model)(**batch(device)).loss, stock) < 1e-2
    assert seen == [torch.bfloat16]


class Normalising(hf.Qwen3ForCausalLM):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits.log_softmax(-1)
        return output


class OwnLoss(hf.GraniteForCausalLM):
    def forward(self, input_ids, labels=None, **_):
        return through_head(self, {"input_ids": input_ids, "labels": labels})


def test_head_may_be_called_in_a_forward_of_ones_own():
    stock, replaced = tiny("granite"), tiny("granite")
    replaced.forward = lambda inputs: through_head(replaced, inputs)
    inheriting = OwnLoss(stock.config)
    inheriting.load_state_dict(stock.state_dict())
    for loss in (replaced(batch()), inheriting(**batch())):
        assert error(loss, stock(**batch()).loss) < 1e-5


class Quantized(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).round()


def with_layer(layer):
    model = tiny("qwen3")
    model.lm_head = layer
    return model


def hooked():
    model = tiny("qwen3")
    model.lm_head.register_forward_hook(lambda *given: given[-1] * 1.01)
    return model


REFUSED = {
    "more to its logits": lambda: Normalising(tiny("qwen3").config),
    "Quantized, and only": lambda: with_layer(Quantized(32, VOCAB)),
    "offloaded": lambda: with_layer(torch.nn.Linear(32, VOCAB, device="meta")),
    "a hook may have changed": hooked,
    "Dora.*no plain LoRA": lambda: adapted(tiny("qwen3"), use_dora=True),
    "ia3.*and only": lambda: peft.get_peft_model(
        tiny("qwen3"), peft.IA3Config(target_modules=["lm_head"], feedforward_modules=[])
    ),
    "Qwen3Model is no transformers model with": lambda: tiny("qwen3").model,
}


@each_way
@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_not_understood_is_refused(cause, way):
    with pytest.raises(Error, match=f"^(head|patch): .*{cause}"):
        way(REFUSED[cause](), batch())


def test_patch_refuses_another_loss():
    own = tiny("qwen3")
    own.loss_function = lambda logits, **_: logits.sum()
    z_loss = tiny("bamba", z_loss_coefficient=0.1, mamba_n_heads=4)
    unshifted = hf.BartForCausalLM(hf.BartConfig(vocab_size=VOCAB, d_model=16, decoder_layers=1))
    for model in (own, z_loss, unshifted):
        with pytest.raises(Error, match="not transformers' ForCausalLMLoss"):
            patch(model)


@pytest.mark.parametrize(
    "more",
    [
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": batch(seed=1)["labels"]},
        {"shift_labels": batch(seed=1)["labels"].flatten()},
        {"ignore_index": 7, "labels": batch()["labels"].clamp(min=7)},
        {"logits_to_keep": 4, "labels": batch()["labels"][:, -4:]},
        {"attention_mask": (batch()["labels"] >= 0).long()},
    ],
    ids=lambda more: next(iter(more)),
)
def test_patch_honours_the_options(more):
    assert_as_stock(tiny("cohere"), through_patch, batch() | more)


def test_patch_keeps_the_loss_of_the_router():
    assert_as_stock(tiny("mixtral", **EXPERTS), through_patch, batch())


def test_patch_serves_a_model_of_images_and_text():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 4, "patch_size": 2}
    text = SIZES | {"model_type": "llama"}
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_id=VOCAB - 1)
    inputs = batch() | {"pixel_values": torch.randn(1, 3, 4, 4)}
    inputs["input_ids"].clamp_(max=VOCAB - 2)[0, :4] = VOCAB - 1
    assert_as_stock(hf.LlavaForConditionalGeneration(config), through_patch, inputs)


def test_without_labels_a_patched_model_is_as_before():
    stock, model, ids = tiny("gemma2"), patch(patch(tiny("gemma2"))), batch()["input_ids"]
    with contextlib.suppress(Error):  # A call that fails must leave no stub behind.
        model(ids, labels=ids + VOCAB)
    with contextlib.suppress(IndexError):
        model(ids + VOCAB, labels=ids)
    assert torch.equal(model(ids).logits, stock(ids).logits)
    assert torch.equal(*(m.generate(ids, max_new_tokens=3) for m in (model, stock)))
    ours, theirs = (inspect.signature(m.forward).parameters for m in (model, stock))
    assert [p for p in ours.values() if p.name in theirs] == [*theirs.values()]
    assert model.state_dict().keys() == stock.state_dict().keys()


def test_a_patched_model_takes_labels_by_position_and_gives_a_tuple():
    model, (ids, labels) = patch(tiny("qwen3")), batch().values()
    loss, logits, *_ = model(ids, None, None, None, None, labels, return_dict=False)
    assert logits is None
    assert error(loss, tiny("qwen3")(ids, labels=labels).loss) < 1e-5


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_logits_under_no_grad_are_those_of_the_call(mode, device):
    model, inputs = patch(tiny("gemma2", device)), batch(device)
    with mode():
        stock = model(inputs["input_ids"]).logits
        read, as_student, as_teacher, stale = (model(**inputs).logits for _ in range(4))
    assert error(torch.cat([read]), stock) < 1e-5
    assert error(torch.tensor(read.tolist(), device=device), stock) < 1e-5
    assert abs(distill(as_student, as_teacher).value) < 1e-6
    with torch.no_grad():
        model.lm_head.weight.mul_(2)
    with pytest.raises(Error, match="weights have changed"):
        stale.argmax(-1)


@pytest.mark.parametrize("wrapped", [lambda model: model, adapted])
def test_a_compiled_model_has_logits_under_no_grad(wrapped):
    torch.compiler.reset()
    model = wrapped(patch(tiny("gemma2")))
    with torch.no_grad():
        found = torch.compile(model, backend="aot_eager")(**batch(), use_cache=False).logits
        assert error(found, model(batch()["input_ids"]).logits) < 1e-5


def test_a_traced_model_has_logits_under_no_grad():
    model, ids = patch(tiny("gemma2")), batch()["input_ids"]
    mask = torch.zeros(len(ids), 1, ids.shape[1], ids.shape[1])  # Its own could not be traced.

    def logits(x):
        return 2 * model(x, attention_mask=mask, labels=x, use_cache=False).logits

    with torch.no_grad():
        expected = logits(ids.flip(1))  # The first call examines the head, which no tracer can.
        assert error(make_fx(logits)(ids)(ids.flip(1)), expected) < 1e-5


def test_a_copy_of_a_patched_model_uses_its_own_weights():
    twin, other = copy.deepcopy(patch(tiny("qwen3"))), tiny("qwen3", seed=1)
    twin.load_state_dict(other.state_dict())
    assert twin(**batch()).logits is None
    assert error(twin(**batch()).loss, other(**batch()).loss) < 1e-5


def test_a_patched_model_is_compiled_once():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def compiled(model, inputs):
        model = torch.compile(patch(model), backend=backend)
        model(**inputs)
        first = len(graphs)
        loss = model(**inputs).loss
        assert len(graphs) == first
        return loss

    assert_as_stock(tiny("gemma2"), compiled, batch() | {"use_cache": False})
    assert any("attention" in str(graph.graph) for graph in graphs)


def test_transformers_peft_and_trl_are_optional():
    code = "import sys, fusel.hf; assert not {'transformers', 'peft', 'trl'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
