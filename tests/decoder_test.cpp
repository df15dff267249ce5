// tests/python/test_transformers.py compares the decoders' numbers with transformers.

#include <fusel/nn/models/spec.h>

#include "support.h"

#include <fmt/core.h>

namespace fusel::test {
namespace {

const std::string llama =
    R"({"model_type": "llama", "vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 2,
  "intermediate_size": 6, "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 9)";
const std::string gpt2 =
    R"({"model_type": "gpt2", "vocab_size": 11, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 9)";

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

TEST_P(Decoder, SamplesOfTheTailGiveTheDenseGradientOnAverage) {
  // One row is repeated with offsets that fill [0, 1), so their mean is the expectation.
  constexpr std::int64_t draws = 4000;
  const Tensor offsets = (arange(draws, DType::f32, device) + 0.5) / draws;
  for (const std::int64_t vocab : {40, 2051}) {
    const Tensor teacher = expand(normal({1, vocab}, 2), {draws, vocab}),
                 start = normal({1, vocab});
    const auto loss_and_gradient = [&](const Teacher& target, Divergence divergence) {
      const Tensor z = leaf(start), loss = distill(expand(z, {draws, vocab}), target,
                                                   {.divergence = divergence, .temperature = 2})
                                               .value;
      loss.backward();
      return std::pair{loss, z.grad()};
    };
    const TopK top = top_k(teacher, 3, {.temperature = 2, .samples = 256, .offsets = offsets});
    const auto [dense, expected] = loss_and_gradient(teacher, Divergence::cross_entropy);
    const auto [loss, gradient] = loss_and_gradient(with_samples(top), Divergence::cross_entropy);
    EXPECT_TRUE(close(loss, values(dense), 1e-4));
    EXPECT_LT(relative_error(gradient, values(expected)), 2e-3);
    EXPECT_LT(relative_error(loss_and_gradient(with_samples(top), Divergence::forward_kl).second,
                             values(expected)),
              2e-3);
    EXPECT_GT(
        relative_error(loss_and_gradient(top, Divergence::forward_kl).second, values(expected)),
        0.2);
  }
}

TEST_P(Decoder, SamplesComeOnlyFromWhatHasMassInTheTail) {
  const Tensor z = floats({0, 9, -inf, 1, -inf, /**/ 3, -inf, -inf, -inf, -inf}, {2, 5});
  for (const double offset : {0.0, 1 - 0x1p-24}) {
    const TopK top = top_k(z, 2, {.samples = 3, .offsets = full({2}, offset)});
    EXPECT_EQ(values(top.samples), (Values{0, 0, 0, -1, -1, -1}));
  }
  EXPECT_EQ(values(top_k(z, 5, {.samples = 1}).samples), (Values{-1, -1}));
  EXPECT_TRUE(throws([&] { top_k(z, 2, {.samples = 1023}); }, {"samples", "1022"}));
  EXPECT_TRUE(throws([&] { with_samples(top_k(z, 2)); }, {"samples"}));
}

TEST_P(Decoder, TopKOfALargeVocabulary) {
  for (const std::int64_t vocab : {2048, 2051}) {
    // The best ids include the last, a tie across groups, and neighbours in one group.
    Values bias(vocab, 0);
    for (const std::int64_t id : {vocab - 1, 70L, 71L, 900L}) bias[id] = 300;
    std::fill_n(bias.begin() + 128, 128, -inf);
    const Tensor weight = normal({vocab, 4});
    select(weight, 0, 900).copy_(select(weight, 0, 70));
    const Head head{normal({9, 4}), weight, floats(bias, {vocab})};
    for (const std::int64_t k : {1, 6}) {
      const TopK top = top_k(head, k);
      const Tensor z = linear(head.hidden, head.weight, head.bias).to(DType::f64);
      const auto [logprobs, order] = topk(log_softmax(z, 1), vocab);
      EXPECT_EQ(values(top.ids), values(narrow(order, 1, 0, k)));
      EXPECT_TRUE(close(top.logprobs, values(narrow(logprobs, 1, 0, k)), 1e-6, 1e-5));
      EXPECT_TRUE(close(top.tail_logprob, values(logsumexp(narrow(logprobs, 1, k, vocab - k), 1)),
                        1e-6, 1e-5));
    }
  }
}

TEST_P(Decoder, OptionsChangeNoGradient) {
  for (const std::string& config : {llama + R"(, "attention_bias": true})", gpt2 + "}"}) {
    nn::Decoder model(config, DType::f64, device);
    const Tensor tokens = labels_for({2, 9}, 11);
    std::vector<std::size_t> saved;
    Tensors expected;
    for (const nn::DecoderOptions options : {nn::DecoderOptions{}, {.recompute = true}}) {
      model.set_options(options);
      model.zero_grad();
      for (int pass = 0; pass < 2; ++pass) {  // The second pass adds in place.
        const Tensor loss = cross_entropy(model.head(tokens), tokens).value;
        if (pass == 0) saved.push_back(Tape(loss).saved_bytes());
        if (expected.empty()) expected = grad(loss, model.parameters(), {.retain_graph = true});
        loss.backward();
      }
      for (std::size_t i = 0; const auto& [name, p] : model.named_parameters())
        EXPECT_TRUE(close(p.grad(), values(2 * expected[i++]), 1e-9, 1e-14)) << name;
    }
    EXPECT_LT(saved[1], saved[0] / 3);
  }
}

TEST_P(Decoder, KeepsItsWeightsPackedWhenItMoves) {
  nn::Decoder model(llama + "}");
  const Tensor tokens = labels_for({2, 9}, 11);
  const Values before = values(model.logits(tokens.to(Device::cpu())));
  model.to(device);
  model.to(DType::f64);
  StateDict state = model.state_dict();
  const Tensor q = state["model.layers.1.self_attn.q_proj.weight"];
  EXPECT_EQ(static_cast<double*>(q.data_ptr()) + q.numel(),
            state["model.layers.1.self_attn.k_proj.weight"].data_ptr());
  EXPECT_LT(relative_error(model.logits(tokens), before), 1e-5);
}

TEST_P(Decoder, HoldsEachWeightOnce) {
  const std::size_t before = memory_stats(device).allocated_bytes;
  const nn::Decoder model(llama + R"(, "hidden_size": 256, "intermediate_size": 512})", DType::f32,
                          device);
  const auto held = static_cast<double>(memory_stats(device).allocated_bytes - before);
  double bytes = 0;
  for (const Tensor& p : model.parameters()) bytes += 4 * static_cast<double>(p.numel());
  EXPECT_GT(bytes, 4e6);
  EXPECT_LT(held, 1.01 * bytes);
}

TEST(DecoderConfig, SpreadLayersKeepTheFamilysPeriod) {
  const auto spec = [](const char* family, int layers) {
    return nn::read_spec(
        fmt::format(R"({{"model_type": "{}", "num_hidden_layers": {}}})", family, layers));
  };
  EXPECT_EQ(nn::spread_layers(spec("llama", 30), 4), (Ids{0, 10, 19, 29}));
  EXPECT_EQ(nn::spread_layers(spec("smollm3", 12), 5), (Ids{0, 2, 6, 7, 10}));
  for (const auto& [family, key] :
       {std::pair{"gemma3_text", "layer_types"}, {"smollm3", "no_rope_layers"}}) {
    const nn::ModelSpec whole = spec(family, 26);
    for (int count = 1; count <= 26; ++count) {
      const Ids layers = nn::spread_layers(whole, count);
      EXPECT_EQ(std::ranges::adjacent_find(layers, std::greater_equal{}), layers.end());
      EXPECT_EQ(nn::config_with_layers(whole, layers)[key], spec(family, count).complete[key]);
    }
  }
}

TEST(DecoderConfig, WhatCannotBeHonouredIsRefusedByName) {
  for (const std::string field :
       {R"("rope_scaling": {"type": "axial", "factor": 2})", R"("hidden_act": "relu2")",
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
  for (const auto& [family, field] : std::vector<std::pair<std::string, std::string>>{
           {"gemma3_text", R"("use_bidirectional_attention": true)"},
           {"gemma3_text", R"("attn_logit_softcapping": 50)"},
           {"gemma3_text", R"("layer_types": ["chunked_attention", "full_attention"])"},
           {"qwen3", R"("layer_types": ["sliding_attention", "full_attention"])"},
           {"mistral", R"("layer_types": ["sliding_attention", "full_attention"])"},
           {"smollm3", R"("no_rope_layers": [1])"},
           {"phi3", R"("partial_rotary_factor": 0.5)"},
           {"phi3",
            R"("rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": []})"},
           {"granite", R"("logits_scaling": 0)"}}) {
    const std::string config = fmt::format(R"({}, "model_type": "{}", {}}})", llama, family, field);
    EXPECT_TRUE(throws([&] { nn::Decoder{config}; }, {field.substr(1, field.find('"', 1) - 1)}));
  }
}

// An optimizer that is given parameters() numbers its state in this order.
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
  // As in transformers, a head that differs from the table is not tied to it.
  EXPECT_EQ(norm(load_with("lm_head.weight", zeros({11, 8}))), 0);
  EXPECT_TRUE(throws([&] { load_with("lm_head.weight", ones({10, 8})); }, {"lm_head.weight"}));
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

class SavedDecoder : public InFolder {};

TEST_F(SavedDecoder, HasTheTokenizerThatItWasLoadedWithOrGiven) {
  const auto teacher = nn::Decoder::load(stored / "checksums/model");
  teacher->save(folder / "copy");
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "generation_config.json"})
    EXPECT_EQ(nn::Tokenizer::read(folder / "copy").files.at(name),
              teacher->tokenizer().files.at(name));

  nn::Decoder student(R"({"model_type": "gpt2", "vocab_size": 12, "n_embd": 2, "n_head": 1})");
  nn::Tokenizer tokenizer = teacher->tokenizer();
  tokenizer.add_stop_ids({7});
  student.set_tokenizer(tokenizer);
  student.save(folder / "student");
  const nn::Tokenizer saved = nn::Decoder::load(folder / "student")->tokenizer();
  EXPECT_EQ(saved.files.at("tokenizer.json"), tokenizer.files.at("tokenizer.json"));
  EXPECT_EQ(saved.stop_ids(), tokenizer.stop_ids());
  EXPECT_EQ(saved.stop_ids().back(), 7);
}

}  // namespace
}  // namespace fusel::test
