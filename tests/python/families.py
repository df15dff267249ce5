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
    "mistral": hf.MistralConfig(**LLAMA, sliding_window=20),
    "ministral": hf.MinistralConfig(
        **LLAMA, head_dim=8, sliding_window=20, layer_types=["full_attention", "sliding_attention"]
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


def load(folder):
    model, report = hf.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model.eval()


def save_tiny(name, folder, **options):
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[name] if isinstance(name, str) else name)
    for parameter in model.parameters():  # so that no bias is 0 and no norm is 1
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, **options)


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
