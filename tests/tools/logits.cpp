// For the comparison with transformers: fusel-logits MODEL TOKENS OUT reads the tensor "tokens"
// from a safetensors file, and saves the model again in the folder OUT, beside its logits and
// gradients.

#include <fusel/fusel.h>

#include <iostream>

int main(int argc, char** argv) try {
  using namespace fusel;
  if (argc != 4) throw Error("usage: fusel-logits MODEL TOKENS OUT");
  const Device device = Device::best();
  const auto model = nn::Decoder::load(argv[1], DType::f32, device);
  const Tensor tokens = load_safetensors(argv[2]).tensors["tokens"].to(device);
  cross_entropy(model->head(tokens), tokens, {.shift = true}).value.backward();
  StateDict results{{"logits", model->logits(tokens)}};
  for (const auto& [name, parameter] : model->named_parameters()) results[name] = parameter.grad();
  model->save(argv[3]);
  save_safetensors(std::filesystem::path(argv[3]) / "results.bin", {results});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
