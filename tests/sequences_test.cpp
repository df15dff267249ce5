// Packed documents and generation, both held to the plain forward pass of one sequence.

#include "support.h"

#include <fmt/core.h>

#include <numeric>
#include <set>

namespace fusel::test {
namespace {

using Int = std::int64_t;
using Lists = std::vector<Ids>;

/// The weights are large, so that the next token depends on all that came before.
std::string config(const char* fields) {
  return fmt::format(R"({{"vocab_size": 23, "hidden_size": 32, "num_hidden_layers": 2,
    "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8,
    "max_position_embeddings": 80, "initializer_range": 0.3, {}}})",
                     fields);
}

const std::vector<std::string> configs{
    config(R"("model_type": "gpt2")"),
    config(R"("model_type": "llama")"),
    config(R"("model_type": "qwen3")"),
    config(R"("model_type": "mistral", "sliding_window": 4)"),
    config(R"("model_type": "gemma3_text", "sliding_window": 4, "sliding_window_pattern": 2,
      "query_pre_attn_scalar": 8, "tie_word_embeddings": false, "final_logit_softcapping": 9)"),
    config(R"("model_type": "phi3", "original_max_position_embeddings": 6,
      "partial_rotary_factor": 0.5,
      "rope_scaling": {"type": "longrope", "short_factor": [1, 2], "long_factor": [3, 7]})"),
    config(R"("model_type": "qwen3_5_text", "full_attention_interval": 2,
      "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 6,
      "linear_value_head_dim": 4)")};

std::vector<std::string> configs_and(const std::vector<const char*>& more) {
  std::vector<std::string> all = configs;
  for (const char* fields : more) all.push_back(config(fields));
  return all;
}

const char* const mixture = R"("model_type": "qwen3_moe", "num_experts": 5,
  "num_experts_per_tok": 2, "moe_intermediate_size": 8)";

Tensor row_of(const Ids& tokens, Device device) {
  return from_vector(tokens, {1, std::ssize(tokens)}).to(device);
}

ON_EACH_DEVICE(Sequences);

TEST_P(Sequences, APackedDocumentScoresAsItDoesAlone) {
  for (const std::string& each : configs) {
    nn::Decoder model(each, DType::f64, device);
    const Tensor tokens = labels_for({2, 12}, 23), upstream = normal({24, 23}, 1, DType::f64);
    const Ids documents{3, 9, 1, 6, 5};
    Tensors alone;
    for (Int first = 0; const Int length : documents) {
      alone.push_back(select(model.logits(narrow(view(tokens, {1, 24}), 1, first, length)), 0, 0));
      first += length;
    }
    const Tensor expected = cat(alone);
    const Tensors wanted = grad(expected, model.parameters(), {.grad_output = upstream});
    for (const nn::DecoderOptions options : {nn::DecoderOptions{}, {.recompute = true}}) {
      model.set_options(options);
      model.zero_grad();
      const Tensor packed = flatten(model.logits(tokens, documents), 0, 1);
      EXPECT_LT(relative_error(packed, values(expected)), 1e-12) << each;
      packed.backward(upstream);
      for (std::size_t i = 0; const auto& [name, p] : model.named_parameters())
        EXPECT_TRUE(close(p.grad(), values(wanted[i++]), 1e-9, 1e-10)) << name << each;
    }
    EXPECT_TRUE(throws([&] { model.head(tokens, {3, 10, 11}); }, {"10 tokens", "room for 9"}));
  }
}

TEST_P(Sequences, GreedyGenerationFollowsTheLogits) {
  const Lists prompts{{5}, {1, 2, 3, 4, 5, 6, 7, 8, 9}, {7, 7, 2}};
  for (const std::string& each : configs_and({mixture})) {
    const nn::Decoder model(each, DType::f64, device);
    const Lists found = model.generate(prompts, {.max_new_tokens = 60, .temperature = 0});
    for (std::size_t i = 0; i < prompts.size(); ++i) {
      ASSERT_EQ(found[i].size(), 60);
      // The later steps are checked at once, as LongRoPE no longer changes the earlier positions.
      Ids tokens = prompts[i];
      for (int step = 0; step < 6; tokens.push_back(found[i][step++])) {
        EXPECT_EQ(argmax(select(model.logits(row_of(tokens, device)), 1, -1)).item<Int>(),
                  found[i][step])
            << each;
      }
      tokens.insert(tokens.end(), found[i].begin() + 6, found[i].end() - 1);
      const Tensor best = argmax(narrow(model.logits(row_of(tokens, device)), 1, -54, 54), 2);
      EXPECT_EQ(best.to_vector<Int>(), Ids(found[i].begin() + 6, found[i].end())) << each;
    }
  }
}

TEST_P(Sequences, AnAnswerIsTheSameWhateverRunsBesideIt) {
  Lists prompts;
  for (int i = 0; i < 9; ++i) prompts.push_back(randint(0, 23, {1 + i * i % 19}).to_vector<Int>());
  std::vector<std::string> all = configs_and(
      {mixture, R"("model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 3})"});
  all.back().replace(all.back().find("80"), 2, "12");
  for (const std::string& each : all) {
    const nn::Decoder model(each, DType::f64, device);
    for (const Int most : {40, 150}) {  // Only the last model has room for the longer answers.
      if (most > 80 && each != all.back()) continue;
      nn::GenerateOptions o{.max_new_tokens = most,
                            .stop_ids = most > 80 ? Ids{} : Ids{3},
                            .repetition_penalty = 1.2};
      Lists alone;
      for (const Ids& prompt : prompts)
        alone.push_back(model.generate({prompt}, o)[0]), ++o.first_prompt;
      o.first_prompt = 0;
      EXPECT_EQ(model.generate(prompts, o), alone) << each;
      o.batch_size = 3;
      EXPECT_EQ(model.generate(prompts, o), alone) << each;
      // Two of the longer answers are admitted and then outgrow this, so one must wait.
      o.cache_tokens = 2 * most;
      EXPECT_EQ(model.generate(prompts, o), alone) << each;
    }
  }
}

TEST_P(Sequences, AnEngineRefillsItsBatchAndGivesItsMemoryBack) {
  const nn::Decoder model(configs[1], DType::f32, device);
  model.generate({Ids(70, 1)});  // The model keeps its RoPE's tables.
  const std::size_t before = memory_stats(device).allocated_bytes;
  {
    nn::Engine engine(model, {.max_new_tokens = 60, .batch_size = 2}, 9, 78);
    engine.submit(0, {1});
    for (int number = 1; number < 6; ++number) engine.submit(number, Ids(78, 2));
    EXPECT_TRUE(throws([&] { engine.submit(6, Ids(79, 2)); }, {"prompt 6", "made for 78"}));
    Ids order;
    while (engine.size() > 0) {
      for (const nn::Answer& answer : engine.step())
        order.push_back(static_cast<Int>(answer.prompt));
    }
    EXPECT_EQ(order, (Ids{1, 2, 3, 4, 5, 0}));
  }
  EXPECT_EQ(memory_stats(device).allocated_bytes, before);
  EXPECT_TRUE(
      throws([&] { model.generate({{1}}, {.cache_tokens = 64}); }, {"80 tokens", "room for 64"}));
}

TEST_P(Sequences, AnEngineReadsTheWeightsAsTheyAreNow) {
  nn::Decoder model(configs[2], DType::f32, device);
  const nn::GenerateOptions options{.max_new_tokens = 20, .temperature = 0};
  nn::Engine engine(model, options, 1, 3);
  std::set<Ids> seen;
  for (int round = 0; round < 3; ++round) {
    engine.submit(0, {1, 2, 3});
    std::vector<nn::Answer> ended;
    while (ended.empty()) ended = engine.step();
    EXPECT_EQ(ended[0].tokens, model.generate({{1, 2, 3}}, options)[0]);
    seen.insert(ended[0].tokens);
    if (round == 1) model.to(DType::f64), model.to(DType::f32);  // That moves them.
    for (const Tensor& p : model.parameters()) p.detach().add_(normal(p.shape(), 0.3));
    model.logits(row_of(Ids(40, 1), device));  // RoPE's table grows.
    empty_cache(device);
  }
  EXPECT_EQ(seen.size(), 3);
}

TEST_P(Sequences, FurtherAnswersLeaveTheFirstAsItIs) {
  const nn::Decoder model(configs[1], DType::f64, device);
  const Lists prompts{{4, 2}, {5}},
      one = model.generate(prompts, {.max_new_tokens = 20}),
      three = model.generate(prompts, {.max_new_tokens = 20, .num_answers = 3});
  EXPECT_EQ((Lists{three[0], three[3]}), one);
  EXPECT_EQ(std::set(three.begin(), three.end()).size(), 6);
}

TEST_P(Sequences, GenerationInBf16ChoosesLikelyTokens) {
  // These sizes take a GPU's fast kernels. Rounding would change which experts are the best few.
  const char* fast = R"("model_type": "qwen3_5_moe_text", "full_attention_interval": 2,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_experts": 3,
    "num_experts_per_tok": 3, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16)";
  for (const std::string& each : configs_and({fast})) {
    const nn::Decoder model(each, DType::bf16, device), exact(each, DType::f32, device);
    exact.load_state_dict(model.state_dict());
    Ids tokens{1, 2, 3, 4, 5, 6, 7};
    const Ids found =
        model.generate({Ids(20, 3), tokens}, {.max_new_tokens = 20, .temperature = 0})[1];
    tokens.insert(tokens.end(), found.begin(), found.end() - 1);
    const Tensor z = narrow(exact.logits(row_of(tokens, device)), 1, -20, 20);
    const Tensor chosen = gather(z, 2, unsqueeze(row_of(found, device), 2));
    EXPECT_LT(mean(max(z, 2, true).values - chosen).item<double>(), 0.05) << each;
  }
}

TEST_P(Sequences, GenerationStops) {
  const nn::Decoder model(configs[1], DType::f64, device);
  const Lists prompts{{5}, Ids(78, 3), {7, 2}};
  const Lists free = model.generate(prompts, {.max_new_tokens = 9});
  EXPECT_EQ(free[1].size(), 3);  // The last of them is drawn at position 79.
  const Lists stopped =
      model.generate(prompts, {.max_new_tokens = 9, .stop_ids = {99, free[0][3]}});
  for (std::size_t i = 0; i < prompts.size(); ++i) {
    const auto stop = std::ranges::find(free[i], free[0][3]);
    EXPECT_EQ(stopped[i], Ids(free[i].begin(), stop == free[i].end() ? stop : stop + 1));
  }
  EXPECT_EQ(model.generate({}), Lists{});
  EXPECT_EQ(model.generate({{1}}, {.max_new_tokens = 0}), Lists(1));
}

TEST_P(Sequences, DrawsDependOnTheSeedAndThePromptsNumberAlone) {
  const nn::Decoder model(configs[1], DType::f64, device);
  const Lists three = model.generate(Lists(3, {4, 2}), {.max_new_tokens = 20, .seed = 7});
  EXPECT_NE(three[1], three[2]);
  EXPECT_EQ(model.generate({{4, 2}}, {.max_new_tokens = 20, .seed = 7, .first_prompt = 2})[0],
            three[2]);
  EXPECT_EQ(
      std::ranges::count(three, model.generate({{4, 2}}, {.max_new_tokens = 20, .seed = 8})[0]), 0);
}

TEST_P(Sequences, DrawsFollowTheSoftmaxWithinItsLimits) {
  const nn::Decoder model(configs[1], DType::f32, device);
  const Tensor logits = narrow(flatten(model.logits(ids({4}, {1, 1}))), 0, 0, 20);
  const Values p = values(softmax(logits / 2, 0));
  constexpr int draws = 3000;
  Values sorted = p;
  std::ranges::sort(sorted, std::greater{});
  for (const auto& [top_p, top_k, min_p] : {std::tuple{1.0, 20, 0.0},
                                            {0.6, 20, 0},
                                            {1e-9, 20, 0},
                                            {1, 4, 0},
                                            {0.7, 5, 0},
                                            {1, 20, 0.3},
                                            {0.9, 12, 0.5}}) {
    Values kept = p, counts(p.size());
    const double mass = std::accumulate(sorted.begin(), sorted.begin() + top_k, 0.0);
    for (double& own : kept) {
      const auto add_likelier = [own](double sum, double other) {
        return other > own ? sum + other : sum;
      };
      if (std::accumulate(p.begin(), p.end(), 0.0, add_likelier) >= top_p * mass ||
          own < sorted[top_k - 1] || own < min_p * sorted[0])
        own = 0;
    }
    for (const Ids& drawn : model.generate(Lists(draws, {4}), {.max_new_tokens = 1,
                                                               .temperature = 2,
                                                               .top_p = top_p,
                                                               .vocab_size = 20,
                                                               .top_k = top_k,
                                                               .min_p = min_p}))
      ++counts.at(drawn[0]);
    const double total = std::accumulate(kept.begin(), kept.end(), 0.0);
    for (std::size_t id = 0; id < p.size(); ++id) {
      const double share = kept[id] / total;
      EXPECT_NEAR(counts[id], draws * share, 4.5 * std::sqrt(draws * share * (1 - share))) << top_p;
    }
  }
}

TEST_P(Sequences, GenerationNamesWhatIsWrong) {
  const nn::Decoder model(configs[1], DType::f32, device);
  EXPECT_TRUE(throws([&] { model.generate({{1}, {}}); }, {"prompt 1", "0 tokens"}));
  EXPECT_TRUE(throws([&] { model.generate({Ids(81, 1)}); }, {"81 tokens", "80"}));
  EXPECT_TRUE(throws([&] { model.generate({{23}}); }, {"token 23"}));
  EXPECT_TRUE(throws([&] { model.generate({{1}}, {.temperature = -1}); }, {"temperature"}));
  EXPECT_TRUE(throws([&] { model.generate({{1}}, {.top_p = 0}); }, {"top_p"}));
  select(model.parameters().back().detach(), 0, 5).fill_(not_a_number);
  for (const double temperature : {0, 1})
    EXPECT_TRUE(
        throws([&] { model.generate({{1}}, {.temperature = temperature}); }, {"not finite"}));
}

}  // namespace
}  // namespace fusel::test
