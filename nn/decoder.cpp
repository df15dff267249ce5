#include <fusel/autograd/checkpoint.h>
#include <fusel/io/detail/file.h>
#include <fusel/nn/decoder.h>
#include <fusel/nn/models/block.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/products.h>
#include <fusel/ops/reduce.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>
#include <fusel/tensor/memory.h>
#include <fusel/tensor/random.h>

namespace fusel::nn {
namespace {

using Int = std::int64_t;
const std::string head_name = "lm_head";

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

struct Decoder::Network {
  Network(Decoder& owner, ModelSpec given, const MakeParameter& make) : spec(std::move(given)) {
    const auto table = [&](const std::string& name, Int rows, std::optional<Int> padding_idx = {}) {
      auto made = std::make_unique<Embedding>(
          make(name + ".weight", {rows, spec.hidden_size}, {.deviation = spec.initializer_range}),
          padding_idx);
      owner.register_module(name, *made);
      return made;
    };
    const WeightNames& names = spec.names;
    const std::string base = names.base + ".";
    tokens = table(base + names.embed_tokens, spec.vocab_size, spec.padding_idx);
    if (!names.embed_positions.empty())
      positions = table(base + names.embed_positions, spec.max_positions);
    for (const LayerSpec& layer : spec.layers) {
      const std::string name = fmt::format("{}{}.{}", base, names.layers, blocks.size());
      blocks.push_back(std::make_shared<Block>(
          spec, layer, [&](const std::string& own, const Shape& shape, Init init) {
            return make(fmt::format("{}.{}", name, own), shape, init);
          }));
      owner.register_module(name, *blocks.back());
    }
    final_norm =
        std::make_unique<Norm>(spec.final_norm, spec.hidden_size, base + names.final_norm, make);
    owner.register_module(base + names.final_norm, final_norm->module());
    if (!spec.tied) output = table(head_name, spec.vocab_size);
  }

  Head operator()(const Tensor& ids) const {
    Tensor x = (*tokens)(ids);
    if (positions) x = x + narrow(positions->weight, 0, 0, ids.size(1));
    for (const auto& block : blocks) {
      const auto run = [block, fused = options.fused](const std::vector<Tensor>& in) {
        return fused ? (*block)(in[0]) : block->unfused(in[0]);
      };
      x = options.recompute ? checkpoint(run, {x}) : run({x});
    }
    return (output ? output : tokens)->head((*final_norm)(x));
  }

  ModelSpec spec;
  DecoderOptions options;
  std::unique_ptr<Embedding> tokens, positions, output;
  std::vector<std::shared_ptr<Block>> blocks;  // A checkpoint may outlive the model.
  std::unique_ptr<Norm> final_norm;
};

Decoder::Decoder() = default;
Decoder::~Decoder() = default;

Decoder::Decoder(std::string_view config_json, DType dtype, Device device) {
  ModelSpec spec =
      at_place("the config", [&] { return spec_within_memory(config_json, dtype, device); });
  if (!spec.unportable.empty())
    fail("the config: transformers would refuse it: {}", spec.unportable);
  network_ = std::make_unique<Network>(
      *this, std::move(spec), [&](const std::string&, const Shape& shape, Init init) {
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
  const MakeParameter take = [&](const std::string& name, const Shape& shape, Init) {
    // A model saved without its head has no prefix, and a tied table may be stored as the head.
    auto found = weights.extract(name);
    if (found.empty()) found = weights.extract(name.substr(name.find('.') + 1));
    if (found.empty() && tied && name == table_name) found = weights.extract(head_name + ".weight");
    if (found.empty()) fail("the weights lack {}", name);
    const Tensor& value = found.mapped();
    if (!value.defined() || !is_floating(value.dtype()))
      fail("{} is not in f64, f32, bf16 or f16", name);
    require_shape("the weights", value, name.c_str(), shape);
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
  if (std::filesystem::exists(folder / "adapter_config.json")) {
    fail(
        "{}: transformers would apply the adapter in adapter_config.json; merge it into the "
        "weights first",
        folder.native());
  }
  StateDict weights = load_safetensors(folder).tensors;
  return at_place(
      folder, [&] { return from_state_dict(config.text(), std::move(weights), dtype, device); });
}

void Decoder::save(const std::filesystem::path& folder) const {
  make_folder(folder);
  const StateDict weights = state_dict();
  save_safetensors(folder / "model.safetensors", {weights, {{"format", "pt"}}});

  // Without an index, vLLM would load every safetensors file in the folder, a checkpoint too.
  Json index;
  Int bytes = 0;
  for (const auto& [name, x] : weights) {
    index["weight_map"][name] = "model.safetensors";
    bytes += x.numel() * size_of(x.dtype());
  }
  index["metadata"]["total_size"] = bytes;
  write_atomically(folder / "model.safetensors.index.json", index.dump(2) + '\n');

  Json config = network_->spec.complete;
  constexpr std::array dtype_names{"float64", "float32", "bfloat16", "float16"};
  config["dtype"] = config["torch_dtype"] =
      dtype_names.at(static_cast<std::size_t>(network_->tokens->weight.dtype()));
  write_atomically(folder / "config.json", config.dump(2) + '\n');
}

void Decoder::set_options(const DecoderOptions& options) { network_->options = options; }
std::string Decoder::config_json() const { return network_->spec.given.dump(); }
Int Decoder::vocab_size() const { return network_->spec.vocab_size; }
Int Decoder::max_positions() const { return network_->spec.max_positions; }

Head Decoder::head(const Tensor& tokens) const {
  require_integer("Decoder", tokens, "tokens");
  if (tokens.dim() != 2) fail("Decoder: tokens must be [batch, time], not {}", tokens.shape());
  if (tokens.size(1) > max_positions()) {
    fail("Decoder: a sequence has {} tokens, but the model has {} positions", tokens.size(1),
         max_positions());
  }
  return (*network_)(tokens);
}

Tensor Decoder::logits(const Tensor& tokens) const {
  const Head last = head(tokens);
  return linear(last.hidden, last.weight, {}, compute_dtype(last.hidden.dtype()));
}

}  // namespace fusel::nn
