// tests/python/test_transformers.py compares the decoders' numbers with transformers.

#include "support.h"

namespace fusel::test {
namespace {

const std::string llama =
    R"({"model_type": "llama", "vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 2,
  "intermediate_size": 6, "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 9)";
const std::string gpt2 =
    R"({"model_type": "gpt2", "vocab_size": 11, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 9)";

ON_EACH_DEVICE(Attention);

// Longer than one block of positions, against the same thing in plain ops.
TEST_P(Attention, MatchesItsDefinitionAcrossBlocks) {
  const std::int64_t time = 300;
  const Tensor at = arange(time, DType::i64, device), hidden = unsqueeze(at, 1) < at;
  for (const DType dtype : {DType::f64, DType::f32, DType::bf16}) {
    const Tensors own{leaf(normal({2, time, 4, 8}, 1, dtype)),
                      leaf(normal({2, time, 2, 8}, 1, dtype)),
                      leaf(normal({2, time, 2, 8}, 1, dtype))};
    Tensors exact, heads;
    for (const Tensor& x : own) {
      exact.push_back(leaf(x.to(DType::f64)));
      heads.push_back(permute(view(exact.back(), {2, time, 2, -1, 8}), {0, 2, 3, 1, 4}));
    }
    const Tensor scores =
        where(hidden, -inf, matmul(heads[0], transpose(heads[1], -1, -2)) / std::sqrt(8));
    const Tensor expected =
        flatten(permute(matmul(softmax(scores, -1), heads[2]), {0, 3, 1, 2, 4}), 2, 3);
    const Tensor y = causal_attention(own[0], own[1], own[2]),
                 upstream = normal(y.shape(), 1, dtype);
    y.backward(upstream);
    expected.backward(upstream);
    const double limit = dtype == DType::f64 ? 1e-13 : dtype == DType::f32 ? 1e-6 : 5e-3;
    EXPECT_LT(relative_error(y, values(expected)), limit);
    for (int i = 0; i < 3; ++i)
      EXPECT_LT(relative_error(own[i].grad(), values(exact[i].grad())), limit) << i;
  }
}

ON_EACH_DEVICE(Decoder);

TEST_P(Decoder, GivesTheCpusLogitsAndSeesNoFuture) {
  for (const std::string& config : {llama + "}", gpt2 + "}"}) {
    const nn::Decoder host(config), model(config, DType::f32, device);
    model.load_state_dict(host.state_dict());
    const Tensor tokens = randint(0, 11, {2, 9}), whole = model.logits(tokens.to(device));
    EXPECT_LT(relative_error(whole, values(host.logits(tokens))), 1e-5);
    EXPECT_LT(relative_error(model.logits(narrow(tokens, 1, 0, 4).to(device)),
                             values(narrow(whole, 1, 0, 4))),
              1e-5);
    EXPECT_TRUE(throws([&] { model.head(labels_for({1, 10}, 11)); }, {"10 tokens", "9 positions"}));
  }
}

TEST_P(Decoder, TopKHasTheExactTail) {
  const Head head{normal({2, 5, 4}, 3), normal({30, 4}), normal({30}), 0.9, 20};
  const TopK top = top_k(head, 3, {.temperature = 2, .vocab_size = 28, .chunk_rows = 3});
  const Tensor z = 20 * tanh(0.9 * linear(head.hidden, head.weight, head.bias) / 20);
  const auto [logprobs, order] = topk(log_softmax(narrow(z, 2, 0, 28) / 2, 2), 28);
  EXPECT_EQ(values(top.ids), values(narrow(order, 2, 0, 3)));
  EXPECT_TRUE(close(top.logprobs, values(narrow(logprobs, 2, 0, 3)), 0, 1e-5));
  EXPECT_TRUE(close(top.tail_logprob, values(logsumexp(narrow(logprobs, 2, 3, 25), 2)), 0, 1e-5));
}

TEST(DecoderConfig, WhatCannotBeHonouredIsRefusedByName) {
  for (const std::string field :
       {R"("rope_scaling": {"type": "yarn", "factor": 2})", R"("hidden_act": "relu2")",
        R"("use_sliding_window": true)", R"("partial_rotary_factor": 0.5)", R"("head_dim": 3)",
        R"("quantization_config": {})", R"("rms_norm_eps": "small")", R"("model_type": "gemma")",
        R"("num_key_value_heads": 3)", R"("vocab_size": 0)",
        R"("layer_types": ["sliding_attention"])", R"("pad_token_id": 11)",
        R"("transformers_weights": "x")",
        R"("rope_parameters": {"full_attention": {"rope_theta": 5.0}})",
        R"("num_attention_heads": 6, "head_dim": 4)"}) {
    EXPECT_TRUE(throws([&] { nn::Decoder(std::string(llama).append(", " + field + "}")); },
                       {field.substr(1, field.find('"', 1) - 1)}));
  }
  EXPECT_TRUE(throws([&] { nn::Decoder(gpt2 + R"(, "scale_attn_by_inverse_layer_idx": true})"); },
                     {"scale_attn_by"}));
}

// Checkpoints of version 1 store the optimizer's state by position.
TEST(DecoderConfig, ParametersKeepTheirOrder) {
  const auto names = [](const std::string& config) {
    std::string all;
    for (const auto& [name, x] : nn::Decoder(config).named_parameters()) {
      if (name.find(".1.") == std::string::npos && name.ends_with(".weight")) {
        const std::string module = name.substr(0, name.rfind('.'));
        all += module.substr(module.rfind('.') + 1) + " ";
      }
    }
    return all;
  };
  EXPECT_EQ(names(llama + "}"),
            "embed_tokens input_layernorm q_proj k_proj v_proj o_proj post_attention_layernorm "
            "gate_proj up_proj down_proj norm lm_head ");
  EXPECT_EQ(names(gpt2 + "}"), "wte wpe ln_1 c_attn c_proj ln_2 c_fc c_proj ln_f ");
}

using DecoderFolder = InFolder;

TEST_F(DecoderFolder, WeightsMustFitTheConfig) {
  const nn::Decoder model("\xef\xbb\xbf" + gpt2 + "}\r\n");
  model.save(folder);
  const auto load_with = [&](const std::string& name, const Tensor& value) {
    StateDict state = model.state_dict();
    state[name] = value;
    if (!value.defined()) state.erase(name);
    save_safetensors(folder / "model.safetensors", {state});
    return values(nn::Decoder::load(folder)->logits(ones({1, 2}, DType::i64)));
  };
  const Values expected = values(model.logits(ones({1, 2}, DType::i64)));
  EXPECT_EQ(load_with("h.0.attn.bias", ones({1})), expected);
  EXPECT_EQ(load_with("lm_head.weight", model.parameters()[0]), expected);
  EXPECT_TRUE(throws([&] { load_with("lm_head.weight", ones({11, 8})); }, {"lm_head.weight"}));
  EXPECT_TRUE(throws([&] { load_with("transformer.ln_f.bias", {}); }, {"lack", "ln_f.bias"}));
  EXPECT_TRUE(
      throws([&] { load_with("transformer.ln_f.bias", ones({7})); }, {"ln_f.bias", "[7]", "[8]"}));
}

TEST(StateDict, OptimizerGoesOnExactly) {
  const auto steps = [](const nn::Decoder& model, nn::AdamW& adam) {
    for (int i = 0; i < 3; ++i) {
      const Tensor tokens = view(arange(8), {1, 8});
      adam.zero_grad();
      cross_entropy(model.head(tokens), tokens, {.shift = true}).value.backward();
      adam.step();
    }
    return values(model.parameters().back());
  };
  const nn::Decoder first(llama + "}", DType::bf16), second(llama + "}", DType::bf16);
  nn::AdamW one(first.parameters()), other(second.parameters());
  steps(first, one);
  other.load_state_dict(one.state_dict());
  second.load_state_dict(first.state_dict());
  EXPECT_EQ(steps(second, other), steps(first, one));
  EXPECT_TRUE(throws([&] { other.load_state_dict({}); }, {"0.master", "missing"}));
}

TEST(Schedule, WarmsUpAndFallsAlongACosine) {
  const nn::WarmupCosine lr{.peak = 1, .warmup = 4, .steps = 10, .floor = 0.2};
  EXPECT_TRUE(close(Values{lr(0), lr(3), lr(4), lr(6), lr(7), lr(10), lr(99)},
                    {0.25, 1, 1, 0.8, 0.6, 0.2, 0.2}, 1e-14));
}

}  // namespace
}  // namespace fusel::test
