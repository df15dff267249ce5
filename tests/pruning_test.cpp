// tests/python/test_pruning.py has every family, and the commands.

#include <fusel/nn/models/spec.h>

#include "support.h"

namespace fusel::test {
namespace {

const std::string prunable =
    R"({"model_type": "llama", "vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 3,
  "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4,
  "initializer_range": 0.2, "max_position_embeddings": 32})";

std::vector<Ids> random_sequences(int count) {
  std::vector<Ids> all(count);
  for (int i = 0; i < count; ++i) all[i] = randint(0, 40, {20 + i % 13}).to_vector<std::int64_t>();
  return all;
}

Tensor weight_of(const nn::Decoder& model, int layer, const std::string& name) {
  return model.state_dict().at("model.layers." + std::to_string(layer) + "." + name + ".weight");
}

ON_EACH_DEVICE(Pruning);

TEST_P(Pruning, KeepingEverythingChangesNothing) {
  const nn::Decoder model(prunable, DType::bf16, device);
  const nn::Pruned same = nn::prune(model, random_sequences(3), {.size = 1});
  EXPECT_EQ(same.kept.layers, (Ids{0, 1, 2}));
  for (const auto& [name, x] : same.model->state_dict()) {
    EXPECT_EQ(x.device(), device);
    EXPECT_EQ(values(x), values(model.state_dict().at(name))) << name;
    EXPECT_NE(x.data_ptr(), model.state_dict().at(name).data_ptr());
  }
}

TEST_P(Pruning, DropsWhatDoesNothing) {
  const nn::Decoder model(prunable, DType::f32, device);
  for (const char* output : {"self_attn.o_proj", "mlp.down_proj"})
    weight_of(model, 1, output).zero_();
  for (const int layer : {0, 2}) {
    narrow(weight_of(model, layer, "mlp.up_proj"), 0, 4 * layer, 16).zero_();
    for (const int head : {layer / 2, 2})
      narrow(weight_of(model, layer, "self_attn.o_proj"), 1, 4 * head, 4).zero_();
  }
  const auto [small, kept] =
      nn::prune(model, random_sequences(9), {.layers = 2, .ffn = 8, .heads = 2}, Device::cpu());
  EXPECT_EQ(kept.layers, (Ids{0, 2}));
  EXPECT_EQ(kept.heads, (std::vector<Ids>{{1, 3}, {0, 3}}));
  EXPECT_EQ(kept.neurons[0], (Ids{16, 17, 18, 19, 20, 21, 22, 23}));
  EXPECT_EQ(kept.neurons[1], (Ids{0, 1, 2, 3, 4, 5, 6, 7}));
  const Tensor tokens = randint(0, 40, {2, 30});
  EXPECT_LT(relative_error(small->logits(tokens), values(model.logits(tokens.to(device)))), 1e-5);
}

TEST_P(Pruning, RefittingMakesUpForNeuronsThatHaveATwin) {
  const nn::Decoder model(prunable, DType::f32, device), without(prunable, DType::f32, device);
  const auto twins = [](const Tensor& x, int dim) {
    return std::pair{narrow(x, dim, 0, 12), narrow(x, dim, 12, 12)};
  };
  for (int layer = 0; layer < 3; ++layer) {
    for (const char* input : {"mlp.gate_proj", "mlp.up_proj"}) {
      const auto [first, second] = twins(weight_of(model, layer, input), 0);
      second.copy_(first);
    }
    twins(weight_of(model, layer, "mlp.down_proj"), 1).second.mul_(0.1);
  }
  without.load_state_dict(model.state_dict());
  for (int layer = 0; layer < 3; ++layer)
    twins(weight_of(without, layer, "mlp.down_proj"), 1).second.zero_();

  const nn::Pruned pruned = nn::prune(model, random_sequences(200), {.ffn = 12});
  const Tensor tokens = labels_for({4, 30}, 40);
  const Values expected = values(model.logits(tokens));
  EXPECT_LT(relative_error(pruned.model->logits(tokens), expected),
            relative_error(without.logits(tokens), expected) / 10);
}

TEST(PrunedSize, SplitsTheCutBetweenLayersAndNeurons) {
  const nn::ModelSpec smollm2 = nn::read_spec(
      R"({"model_type": "llama", "hidden_size": 576, "num_hidden_layers": 30,
      "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3})");
  const auto shape = [&](const nn::PrunedSize& size) {
    const nn::ModelSpec spec = nn::pruned_spec(smollm2, size);
    const nn::LayerSpec& layer = spec.layers[0];
    return Ids{std::ssize(spec.layers), layer.mlp.intermediate_size, layer.attention.num_kv_heads};
  };
  EXPECT_EQ(shape({.size = 0.5}), (Ids{22, 896, 3}));
  EXPECT_EQ(shape({.size = 0.5, .layers = 30}), (Ids{30, 512, 3}));
  EXPECT_EQ(shape({.size = 0.5, .ffn = 1536}), (Ids{15, 1536, 3}));
  EXPECT_EQ(shape({.heads = 4}), (Ids{30, 1536, 2}));
  for (int percent = 3; percent <= 100; ++percent) {
    const nn::ModelSpec spec = nn::pruned_spec(smollm2, {.size = percent / 100.0});
    EXPECT_NEAR(spec.layer_weights() / smollm2.layer_weights(), percent / 100.0, percent * 4e-4);
    EXPECT_EQ(spec.layers[0].mlp.intermediate_size % 64, 0);
  }
  EXPECT_TRUE(throws([&] { shape({.heads = 5}); }, {"5 heads", "3 groups of 3"}));
  EXPECT_TRUE(throws([&] { shape({.width = 512}); }, {"transformers", "width of 512"}));
  EXPECT_TRUE(throws([&] { shape({.size = 0.1, .layers = 30}); }, {"nearest is 0.28"}));
  EXPECT_TRUE(throws([&] { shape({.size = not_a_number}); }, {"size"}));
  EXPECT_TRUE(throws([&] { shape({.ffn = 2000}); }, {"ffn", "has 1536"}));
}

TEST(PrunedSize, BadInputIsNamed) {
  const nn::Decoder model(prunable);
  EXPECT_TRUE(throws([&] { nn::prune(model, {}, {.layers = 1}); }, {"no sequences"}));
  EXPECT_TRUE(
      throws([&] { nn::prune(model, {{1}, {40}}, {.layers = 1}); }, {"sequence 1", "token 40"}));
  weight_of(model, 1, "mlp.up_proj").fill_(not_a_number);
  EXPECT_TRUE(throws([&] { nn::prune(model, {{1}}, {.layers = 1}); }, {"layer 1", "not finite"}));
}

}  // namespace
}  // namespace fusel::test
