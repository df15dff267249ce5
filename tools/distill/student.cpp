#include "student.h"

#include <fusel/io/detail/file.h>

#include <fnmatch.h>

namespace distill {
namespace {

/// A model of the Llama family, with more ids than whatever teaches it. The rest are cut later.
nn::ModelSpec new_student(const Settings& s, Int positions) {
  const Int width = s.width > 0 ? s.width : 512,
            heads = s.heads > 0 ? s.heads : std::max<Int>(1, width / 64);
  if (width % (2 * heads) != 0)
    fail("--width {} must be a multiple of twice --heads {}", width, heads);
  // The special tokens are added when the model is saved.
  return nn::read_spec(Json{
      {"model_type", "llama"},
      {"vocab_size", 1 << 24},
      {"num_hidden_layers", s.layers > 0 ? s.layers : 6},
      {"hidden_size", width},
      {"intermediate_size", (width * 8 / 3 + 63) / 64 * 64},
      {"num_attention_heads", heads},
      {"max_position_embeddings",
       std::max(s.seq_len, positions > 0 ? positions : data::longest_default_row)},
      {"tie_word_embeddings", true},
      {"bos_token_id", nullptr},
      {"eos_token_id",
       nullptr}}.dump());
}

/// Renames the kept layers' weights, and drops the others'. The names may lack the model's prefix.
StateDict weights_of_layers(const StateDict& all, const std::string& list,
                            const std::vector<Int>& layers) {
  StateDict kept;
  for (const auto& [name, x] : all) {
    const std::size_t at = ("." + name).find("." + list + ".");
    if (at == std::string::npos) kept[name] = x;
    const std::size_t number = at + list.size() + 1;
    for (std::size_t i = 0; i < layers.size() && at != std::string::npos; ++i) {
      if (const std::string old = std::to_string(layers[i]);
          name.substr(number).starts_with(old + "."))
        kept[std::string(name).replace(number, old.size(), std::to_string(i))] = x;
    }
  }
  return kept;
}

std::vector<Int> kept_layers(const Settings& s, const nn::ModelSpec& whole) {
  const Int count = std::ssize(whole.layers);
  if (s.layers > count) fail("--layers is {}, but {} has {}", s.layers, s.student, count);
  for (const Int layer : s.keep_layers) {
    if (layer < 0 || layer >= count)
      fail("--keep-layers has {}, but {} has layers 0 to {}", layer, s.student, count - 1);
  }
  return s.layers > 0 ? nn::spread_layers(whole, s.layers) : s.keep_layers;
}

}  // namespace

StudentStart::StudentStart(const Settings& s, Int teacher_positions)
    : spec(s.student.empty() ? new_student(s, teacher_positions) : read_config(s.student)),
      is_pretrained(fs::is_directory(s.student)),
      source_layers(std::ssize(spec.layers)) {
  if (!s.student.empty()) kept = kept_layers(s, spec);
  if (kept.empty()) return;
  spec = at_place("--keep-layers",
                  [&] { return nn::read_spec(nn::config_with_layers(spec, kept).dump()); });
}

std::unique_ptr<nn::Decoder> StudentStart::build(const Settings& s) const {
  manual_seed(s.seed);
  if (!is_pretrained) return std::make_unique<nn::Decoder>(spec.given.dump(), s.dtype, s.device);
  StateDict weights = nn::load_weights(s.student);
  if (!kept.empty()) weights = weights_of_layers(weights, spec.names.layers, kept);
  cut_vocabulary(weights, read_config(s.student), spec.vocab_size);
  return at_place(s.student, [&] {
    return nn::Decoder::from_state_dict(spec.given.dump(), std::move(weights), s.dtype, s.device);
  });
}

double StudentStart::learning_rate() const {
  const double left = static_cast<double>(spec.layers.size()) / static_cast<double>(source_layers);
  const double times_width = is_pretrained ? std::min(0.035 + 2.4 * (1 - left), 0.7) : 0.7;
  // The rule was measured on widths of several hundred, and would overshoot on a toy.
  return times_width / static_cast<double>(std::max<Int>(spec.hidden_size, 256));
}

std::vector<Int> layers_as_deep(const std::vector<Int>& layers, Int depth, Int teacher_depth) {
  std::vector<Int> matched;
  matched.reserve(layers.size());
  for (const Int layer : layers)
    matched.push_back(((layer + 1) * teacher_depth + depth - 1) / depth - 1);
  return matched;
}

nn::ModelSpec with_vocabulary(const nn::ModelSpec& spec, Int size) {
  if (size == spec.vocab_size) return spec;
  Json config = spec.given;
  config["vocab_size"] = size;
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (const Json& id = member(spec.complete, key); id.is_number() && id >= size)
      config[key] = nullptr;
  }
  return nn::read_spec(config.dump());
}

void cut_vocabulary(StateDict& state, const nn::ModelSpec& spec, Int size) {
  for (auto& [name, x] : state) {
    const bool has_ids = name.find(spec.names.embed_tokens + ".weight") != std::string::npos ||
                         name.starts_with("lm_head.weight");
    if (has_ids && x.defined() && x.dim() == 2 && x.size(0) == spec.vocab_size)
      x = narrow(x, 0, 0, size);
  }
}

void freeze(const nn::Decoder& student, const std::vector<std::string>& patterns) {
  const nn::NamedTensors parameters = student.named_parameters();
  for (const std::string& pattern : patterns) {
    bool found = false;
    for (const auto& [name, x] : parameters) {
      // A pattern matches whole parts of a name, so that layers.1 is not layers.10 too.
      if (fnmatch(("*." + pattern + ".*").c_str(), ("." + name + ".").c_str(), 0) != 0) continue;
      x.requires_grad_(false);
      found = true;
    }
    if (!found) {
      fail("--freeze {} matches no parameter; they have names such as {} and {}", brief(pattern),
           parameters.front().first, parameters[parameters.size() / 2].first);
    }
  }
  if (std::ranges::none_of(student.parameters(), &Tensor::requires_grad))
    fail("--freeze leaves no parameter to train");
}

}  // namespace distill
