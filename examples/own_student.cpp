// A student of your own with dropout, a term on hidden states and parameter groups.
// `fusel-own-student FILE STEPS` goes on from FILE if that exists, trains to STEPS, and saves it.

#include <fusel/fusel.h>

#include <iostream>

using namespace fusel;

constexpr std::int64_t vocab = 200, width = 24, teacher_width = 32;

struct Model : nn::Module {
  nn::Embedding embed{randn({vocab, width}) * 0.1};
  nn::ModuleList<nn::Linear> layers{2, width, width};
  nn::Dropout drop{0.1};
  nn::RMSNorm norm{width};
  nn::Linear to_teacher{width, teacher_width};
  Tensor step = register_buffer("step", zeros({}, DType::i64));

  Model() {
    register_module("embed", embed);
    register_module("layers", layers);
    register_module("drop", drop);
    register_module("norm", norm);
    register_module("to_teacher", to_teacher);
  }
  Head head(const Tensor& tokens) const {
    Tensor x = embed(tokens);
    for (const nn::Linear& layer : layers) x += drop(gelu(layer(x)));
    return embed.head(norm(x));  // The output layer is tied to the embedding.
  }
};

int main(int argc, char** argv) try {
  if (argc != 3) throw Error("usage: fusel-own-student FILE STEPS");
  const Device device = Device::best();
  // nn::Decoder::load(folder) would give a real teacher.
  const nn::Decoder teacher(R"({"model_type": "qwen3", "vocab_size": 200, "hidden_size": 32,
    "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 2,
    "intermediate_size": 8, "initializer_range": 0.1})",
                            DType::f32, device);
  for (const Tensor& p : teacher.parameters()) p.requires_grad_(false);
  Model student;
  student.to(device);
  std::vector<Tensor> matrices, others;
  for (const Tensor& p : student.parameters()) (p.dim() > 1 ? matrices : others).push_back(p);
  nn::AdamW optimizer(matrices, {.lr = 1e-2, .weight_decay = 0.1});
  optimizer.add_param_group({.params = others, .weight_decay = 0});

  if (std::filesystem::exists(argv[1])) {
    StateDict saved = load_safetensors(argv[1]).tensors, rest;
    for (const auto& name : student.load_state_dict(saved, false).unexpected_keys)
      rest[name] = saved[name];
    set_rng_state(rest.extract("rng").mapped());
    optimizer.load_state_dict(rest);
  }
  for (int step = student.step.item<int>(); step < std::stoi(argv[2]); ++step, student.step += 1) {
    const Tensor tokens = randint(0, vocab, {8, 32}, DType::i64, device);
    const nn::DecoderOutput theirs = teacher.forward(tokens, {.layers = {0}});
    const Head own = student.head(tokens);
    Tensor loss = distill(own, theirs.head).value;
    loss +=
        1 - mean(cosine_similarity(student.to_teacher(own.hidden), theirs.hidden_states[0], -1));
    optimizer.zero_grad();
    loss.backward();
    optimizer.clip_and_step(1);
    if (step % 25 == 0) std::cout << "step " << step << ": " << loss.item<double>() << '\n';
  }
  StateDict all = student.state_dict();
  all.merge(optimizer.state_dict());
  all["rng"] = get_rng_state();
  save_safetensors(argv[1], {all});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
