#include <fusel/io/detail/file.h>
#include <fusel/losses/logits.h>
#include <fusel/nn/decoder.h>
#include <fusel/nn/models/network.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/detail/attention.h>
#include <fusel/ops/reduce.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>
#include <fusel/tensor/memory.h>
#include <fusel/tensor/random.h>

namespace fusel::nn {
namespace {

/// Checkpoints carry these buffers, which the config already determines, or which only another
/// program's quantized activations need.
bool is_buffer(const std::string& name) {
  return std::ranges::any_of(
      std::array{".attn.bias", ".attn.masked_bias", ".inv_freq", ".input_scale",
                 ".activation_scale", ".k_scale", ".v_scale"},
      [&](const char* end) { return name.ends_with(end); });
}

/// Takes a stored weight in FP8 out of `weights`. As in `transformers`, the shape of its scales
/// says whether there is one for each block, for each row, or for all.
Tensor take_dequantized(StateDict& weights, const std::string& name, Device device) {
  const Tensor bytes = weights.extract(name + e4m3_suffix).mapped();
  auto found = weights.extract(name + "_scale_inv");
  if (found.empty()) found = weights.extract(name + "_scale");
  if (found.empty() || !found.mapped().defined() || !is_floating(found.mapped().dtype()))
    fail("{} is in FP8, but has no weight_scale_inv or weight_scale in f32, bf16 or f16", name);
  const Tensor scales = found.mapped();
  const Int rows = scales.dim() > 0 ? scales.size(0) : 1,
            cols = scales.dim() > 1 ? scales.size(1) : 1;
  if (bytes.dim() != 2 || scales.dim() > 2 || bytes.numel() * rows * cols == 0 ||
      bytes.size(0) % rows != 0 || bytes.size(1) % cols != 0)
    fail("{} is {}, which its scales of {} do not divide", name, bytes.shape(), scales.shape());
  return view(view(from_e4m3(bytes.to(device)), {rows, bytes.size(0) / rows, cols, -1}) *
                  view(copy_of(scales, DType::f32, device), {rows, 1, cols, 1}),
              bytes.shape());
}

std::unique_ptr<Decoder> from_weights(ModelSpec spec, StateDict weights, DType dtype,
                                      Device device) {
  require_memory(device, spec.weight_bytes(dtype), "the model");
  const std::string table_name = spec.names.base + "." + spec.names.embed_tokens + ".weight";
  // Some checkpoints store a tied head all the same. One that differs is untied, as in
  // `transformers`.
  const std::string own_head = head_name + ".weight",
                    stored = weights.contains(table_name) ? table_name
                                                          : spec.names.embed_tokens + ".weight";
  if (spec.tied && weights.contains(own_head) && weights.contains(stored)) {
    const Tensor &head = weights[own_head], &table = weights[stored];
    if (head.defined() && table.defined() && head.shape() == table.shape() &&
        sum(head.to(device) != table.to(device)).item<Int>() == 0) {
      weights.erase(own_head);
    } else {
      spec.given["tie_word_embeddings"] = spec.complete["tie_word_embeddings"] = spec.tied = false;
    }
  }
  const bool tied = spec.tied;
  const MakeParameter take = [&](const WeightInfo& info) {
    const std::string& name = info.name;
    // A model saved without its head has no prefix, and a tied table may be stored as the head.
    auto found = weights.extract(name);
    if (found.empty()) found = weights.extract(name.substr(name.find('.') + 1));
    if (found.empty() && tied && name == table_name) found = weights.extract(own_head);
    if (found.empty()) fail("the weights lack {}", name);
    const Tensor value = weights.contains(found.key() + e4m3_suffix)
                             ? take_dequantized(weights, found.key(), device)
                             : found.mapped();
    if (!value.defined() || !is_floating(value.dtype()))
      fail("{} is not in f64, f32, bf16 or f16, nor in E4M3", name);
    require_shape("the weights", value, name.c_str(), info.shape());
    return copy_of(value, dtype, device);
  };
  auto decoder = std::make_unique<Decoder>(std::move(spec), take);

  for (const auto& [name, value] : weights) {
    if (!is_buffer(name)) fail("the weights have {}, for which the config has no place", name);
  }
  return decoder;
}

std::unique_ptr<Decoder> from_folder(const std::filesystem::path& folder, DType dtype,
                                     Device device, bool quantized) {
  const MappedFile config(folder / "config.json");
  ModelSpec spec = at_place(folder / "config.json", [&] { return read_spec(config.text()); });
  spec.quantized = quantized;
  StateDict weights = load_weights(folder);
  auto decoder = at_place(
      folder, [&] { return from_weights(std::move(spec), std::move(weights), dtype, device); });
  decoder->network().tokenizer = Tokenizer::read(folder);
  return decoder;
}

ModelSpec spec_of_new_model(std::string_view config_json, DType dtype, Device device) {
  ModelSpec spec = at_place("the config", [&] { return read_spec(config_json); });
  require_memory(device, spec.weight_bytes(dtype), "the model");
  if (!spec.unportable.empty())
    fail("the config: transformers would refuse it: {}", spec.unportable);
  return spec;
}

}  // namespace

Decoder::Decoder(ModelSpec spec, const MakeParameter& make) {
  const bool trainable = !spec.quantized && !spec.has_experts();
  network_ = std::make_unique<Network>(std::move(spec), [&](const WeightInfo& info) {
    const Tensor value = make(info);
    return info.quantized ? value : register_parameter(info.name, value).requires_grad_(trainable);
  });
}

Decoder::Decoder(std::string_view config_json, DType dtype, Device device)
    : Decoder(spec_of_new_model(config_json, dtype, device), [&](const WeightInfo& info) {
        const auto [mean, deviation] = info.init;
        return (deviation > 0 ? randn(info.shape(), DType::f32, device).mul_(deviation).add_(mean)
                              : full(info.shape(), mean, DType::f32, device))
            .to(dtype);
      }) {}

Decoder::~Decoder() = default;

std::unique_ptr<Decoder> Decoder::from_state_dict(std::string_view config_json, StateDict weights,
                                                  DType dtype, Device device) {
  return from_weights(read_spec(config_json), std::move(weights), dtype, device);
}

std::unique_ptr<Decoder> Decoder::load(const std::filesystem::path& folder, DType dtype,
                                       Device device) {
  return from_folder(folder, dtype, device, false);
}

std::unique_ptr<Decoder> Decoder::load_fp8(const std::filesystem::path& folder, DType dtype,
                                           Device device) {
  require_fp8(device);
  return from_folder(folder, dtype, device, true);
}

void Decoder::save(const std::filesystem::path& folder) const { save(folder, state_dict()); }

void Decoder::save(const std::filesystem::path& folder, const StateDict& weights) const {
  if (network_->spec.quantized) fail("Decoder::save: a model in FP8 cannot be saved");
  save_folder(folder, network_->spec, weights, tokenizer(), network_->tokenizer_was_set);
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
