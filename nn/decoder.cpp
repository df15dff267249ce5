#include <fusel/io/detail/file.h>
#include <fusel/losses/logits.h>
#include <fusel/nn/decoder.h>
#include <fusel/nn/models/network.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/detail/attention.h>
#include <fusel/ops/reduce.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>
#include <fusel/tensor/memory.h>
#include <fusel/tensor/random.h>

namespace fusel::nn {
namespace {

/// Checkpoints carry these buffers, which the config already determines.
bool is_buffer(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with(".inv_freq");
}

ModelSpec spec_within_memory(std::string_view config_json, DType dtype, Device device) {
  ModelSpec spec = read_spec(config_json);
  require_memory(device, spec.parameter_count() * size_of(dtype), "the model");
  return spec;
}

}  // namespace

StateDict load_weights(const std::filesystem::path& folder) {
  if (std::filesystem::exists(folder / "adapter_config.json")) {
    fail(
        "{}: transformers would apply the adapter in adapter_config.json; merge it into the "
        "weights first",
        folder.native());
  }
  return load_safetensors(folder).tensors;
}

Decoder::Decoder() = default;
Decoder::~Decoder() = default;

Decoder::Decoder(std::string_view config_json, DType dtype, Device device) {
  ModelSpec spec =
      at_place("the config", [&] { return spec_within_memory(config_json, dtype, device); });
  if (!spec.unportable.empty())
    fail("the config: transformers would refuse it: {}", spec.unportable);
  network_ = std::make_unique<Network>(*this, std::move(spec), [&](const WeightInfo& info) {
    const Shape shape = info.shape();
    const Init init = info.init;
    return (init.deviation > 0 ? randn(shape, DType::f32, device).mul_(init.deviation)
                               : full(shape, init.mean, DType::f32, device))
        .to(dtype);
  });
}

std::unique_ptr<Decoder> Decoder::from_state_dict(std::string_view config_json, StateDict weights,
                                                  DType dtype, Device device) {
  ModelSpec spec = spec_within_memory(config_json, dtype, device);
  const std::string table_name = spec.names.base + "." + spec.names.embed_tokens + ".weight";
  const bool tied = spec.tied;
  const MakeParameter take = [&](const WeightInfo& info) {
    const std::string& name = info.name;
    // A model saved without its head has no prefix, and a tied table may be stored as the head.
    auto found = weights.extract(name);
    if (found.empty()) found = weights.extract(name.substr(name.find('.') + 1));
    if (found.empty() && tied && name == table_name) found = weights.extract(head_name + ".weight");
    if (found.empty()) fail("the weights lack {}", name);
    const Tensor& value = found.mapped();
    if (!value.defined() || !is_floating(value.dtype()))
      fail("{} is not in f64, f32, bf16 or f16", name);
    require_shape("the weights", value, name.c_str(), info.shape());
    return copy_of(value, dtype, device);
  };
  std::unique_ptr<Decoder> decoder(new Decoder);
  decoder->network_ = std::make_unique<Network>(*decoder, std::move(spec), take);

  const Tensor table = decoder->network_->tokens->weight.detach();
  for (const auto& [name, value] : weights) {
    // Some checkpoints store a tied head all the same.
    const bool copy_of_table = name == head_name + ".weight" && value.defined() &&
                               value.shape() == table.shape() &&
                               sum(copy_of(value, dtype, device) != table).item<Int>() == 0;
    if (!is_buffer(name) && !copy_of_table)
      fail("the weights have {}, for which the config has no place", name);
  }
  return decoder;
}

std::unique_ptr<Decoder> Decoder::load(const std::filesystem::path& folder, DType dtype,
                                       Device device) {
  const MappedFile config(folder / "config.json");
  at_place(folder / "config.json", [&] { read_spec(config.text()); });
  StateDict weights = load_weights(folder);
  auto decoder = at_place(
      folder, [&] { return from_state_dict(config.text(), std::move(weights), dtype, device); });
  decoder->network_->tokenizer = Tokenizer::read(folder);
  return decoder;
}

void Decoder::save(const std::filesystem::path& folder) const {
  save_folder(folder, network_->spec, state_dict(), tokenizer(), network_->tokenizer_was_set);
}

const Tokenizer& Decoder::tokenizer() const { return network_->tokenizer; }

void Decoder::set_tokenizer(const Tokenizer& tokenizer) {
  network_->tokenizer = portable_tokenizer(tokenizer, network_->spec);
  network_->tokenizer_was_set = true;
}

void Decoder::set_options(const DecoderOptions& options) { network_->options = options; }
std::string Decoder::config_json() const { return network_->spec.given.dump(); }
Int Decoder::vocab_size() const { return network_->spec.vocab_size; }
Int Decoder::hidden_size() const { return network_->spec.hidden_size; }
Int Decoder::num_layers() const { return std::ssize(network_->layers); }
Int Decoder::max_positions() const { return network_->spec.max_positions; }

Head Decoder::head(const Tensor& tokens, const std::vector<Int>& documents) const {
  return forward(tokens, {documents}).head;
}

DecoderOutput Decoder::forward(const Tensor& tokens, const ForwardOptions& options) const {
  const auto& [documents, layers] = options;
  for (const Int layer : layers) {
    if (layer < 0 || layer >= num_layers())
      fail("Decoder: there is no layer {} among {}", layer, num_layers());
  }
  require_integer("Decoder", tokens, "tokens");
  if (tokens.dim() != 2) fail("Decoder: tokens must be [batch, time], not {}", tokens.shape());
  require_documents("Decoder", documents, tokens.size(0), tokens.size(1));
  TokenBatch batch = TokenBatch::of_rows(tokens, documents);
  if (batch.max_len > max_positions()) {
    fail("Decoder: a sequence has {} tokens, but the model has {} positions", batch.max_len,
         max_positions());
  }
  return (*network_)(std::move(batch), {}, layers);
}

Tensor Decoder::logits(const Tensor& tokens, const std::vector<Int>& documents) const {
  return fusel::logits(head(tokens, documents));
}

}  // namespace fusel::nn
