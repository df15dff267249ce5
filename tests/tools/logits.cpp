// For the comparison with transformers: fusel-logits MODEL TOKENS OUT reads the tensor "tokens"
// from a safetensors file, and saves the model again in the folder OUT, beside its logits and
// gradients. If the file also has "documents", those lengths fill the rows.

#include <fusel/fusel.h>

#include <iostream>

int main(int argc, char** argv) try {
  using namespace fusel;
  if (argc != 4) throw Error("usage: fusel-logits MODEL TOKENS OUT");
  const Device device = Device::best();
  const auto model = nn::Decoder::load(argv[1], DType::f32, device);
  StateDict given = load_safetensors(argv[2]).tensors;
  const Tensor tokens = given["tokens"].to(device);
  std::vector<std::int64_t> documents;
  if (given.contains("documents")) documents = given["documents"].to_vector<std::int64_t>();
  StateDict results{{"logits", model->logits(tokens, documents).detach()}};
  if (const Tensor loss =
          cross_entropy(model->head(tokens, documents), tokens, {.shift = true}).value;
      loss.requires_grad()) {
    loss.backward();
    for (const auto& [name, parameter] : model->named_parameters())
      results[name] = parameter.grad();
  }
  model->save(argv[3]);
  save_safetensors(std::filesystem::path(argv[3]) / "results.bin", {results});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
