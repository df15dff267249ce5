"""A tiny model of each family, with every feature that it may have."""

import torch
import transformers as hf

GPT2 = {
    "vocab_size": 97,
    "n_embd": 32,
    "n_layer": 2,
    "n_head": 4,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
LLAMA = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 5.0, 9.0],
}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
QWEN3_5 = LLAMA | {
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
    "layer_types": ["linear_attention", "full_attention"],
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
CONFIGS = {
    "gpt2": hf.GPT2Config(**GPT2),
    "gpt2 unusual": hf.GPT2Config(
        **GPT2,
        n_inner=24,
        activation_function="relu",
        scale_attn_weights=False,
        tie_word_embeddings=False,
    ),
    "llama": hf.LlamaConfig(**LLAMA),
    "llama 3": hf.LlamaConfig(**LLAMA, rope_parameters=LLAMA3_ROPE, tie_word_embeddings=True),
    "llama unusual": hf.LlamaConfig(
        **LLAMA,
        head_dim=6,
        attention_bias=True,
        mlp_bias=True,
        hidden_act="gelu",
        rope_parameters={"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0},
    ),
    "llama with padding": hf.LlamaConfig(**LLAMA, pad_token_id=5),
    "qwen2": hf.Qwen2Config(**LLAMA, pad_token_id=96),
    "qwen2 with a window": hf.Qwen2Config(
        **LLAMA, use_sliding_window=True, sliding_window=20, max_window_layers=1
    ),
    "qwen3": hf.Qwen3Config(**LLAMA, head_dim=12, tie_word_embeddings=True),
    "qwen3 with yarn": hf.Qwen3Config(
        **LLAMA, head_dim=16, attention_bias=True, rope_parameters=dict(YARN)
    ),
    "qwen3.5": hf.Qwen3_5TextConfig(**QWEN3_5),
    "mistral": hf.MistralConfig(**LLAMA, sliding_window=20),
    "ministral": hf.MinistralConfig(
        **LLAMA, head_dim=8, sliding_window=20, layer_types=["full_attention", "sliding_attention"]
    ),
    "ministral3": hf.Ministral3Config(
        **LLAMA,
        head_dim=8,
        max_position_embeddings=512,
        rope_parameters=YARN
        | {
            "factor": 16.0,
            "rope_theta": 1e4,
            "llama_4_scaling_beta": 0.3,
            "original_max_position_embeddings": 32,
        },
    ),
    "smollm3": hf.SmolLM3Config(
        **LLAMA, **TOKENS, no_rope_layer_interval=2, use_sliding_window=True, sliding_window=20
    ),
    "phi3": hf.Phi3Config(**LLAMA, **TOKENS, sliding_window=20, hidden_act="gelu"),
    "phi3 with longrope": hf.Phi3Config(
        **LLAMA,
        **TOKENS,
        original_max_position_embeddings=24,
        rope_parameters=LONGROPE | {"partial_rotary_factor": 0.75},
    ),
    "olmo2": hf.Olmo2Config(**LLAMA, **TOKENS),
    "olmo3": hf.Olmo3Config(
        **LLAMA,
        **TOKENS,
        sliding_window=20,
        layer_types=["sliding_attention", "full_attention"],
        rope_scaling=dict(YARN),
    ),
    "granite": hf.GraniteConfig(
        **LLAMA,
        embedding_multiplier=12.0,
        residual_multiplier=0.22,
        attention_multiplier=0.6,
        logits_scaling=8.0,
    ),
    "gemma3": hf.Gemma3TextConfig(
        **LLAMA,
        head_dim=12,
        query_pre_attn_scalar=7,
        sliding_window=20,
        sliding_window_pattern=2,
        final_logit_softcapping=3.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
}
MIXTURES = {
    "qwen3 moe": hf.Qwen3MoeConfig(**LLAMA, **EXPERTS, head_dim=12, norm_topk_prob=True),
    "qwen3 moe in one layer": hf.Qwen3MoeConfig(**LLAMA, **EXPERTS, mlp_only_layers=[0]),
    "qwen3.5 moe": hf.Qwen3_5MoeTextConfig(
        **QWEN3_5, **EXPERTS, shared_expert_intermediate_size=20
    ),
}
EVERY = CONFIGS | MIXTURES


def load(folder):
    model, report = hf.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model.eval()


def save_tiny(name, folder, **options):
    model = hf.AutoModelForCausalLM.from_config(EVERY[name] if isinstance(name, str) else name)
    for parameter in model.parameters():  # so that no bias is 0 and no norm is 1
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, **options)


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
