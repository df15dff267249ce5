#include "student.h"

#include <fusel/io/detail/file.h>

#include <fnmatch.h>

namespace distill {
namespace {

/// A model of the Llama family, with the vocabulary of whatever teaches it.
nn::ModelSpec new_student(const Settings& s, Int vocab_size) {
  if (vocab_size == 0) fail("a new student with no teacher needs --vocab-size");
  const Int width = s.width > 0 ? s.width : 512,
            heads = s.heads > 0 ? s.heads : std::max<Int>(1, width / 64);
  if (width % (2 * heads) != 0)
    fail("--width {} must be a multiple of twice --heads {}", width, heads);
  // The special tokens are added when the model is saved.
  return nn::read_spec(Json{
      {"model_type", "llama"},
      {"vocab_size", vocab_size},
      {"num_hidden_layers", s.layers > 0 ? s.layers : 6},
      {"hidden_size", width},
      {"intermediate_size", (width * 8 / 3 + 63) / 64 * 64},
      {"num_attention_heads", heads},
      {"max_position_embeddings", std::max<Int>(s.seq_len, 2048)},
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

}  // namespace

std::vector<Int> kept_layers(const Settings& s) {
  if (s.student.empty() || (s.keep_layers.empty() && s.layers == 0)) return {};
  const Int count = std::ssize(read_config(s.student).layers);
  if (s.layers > count) fail("--layers is {}, but {} has {}", s.layers, s.student, count);
  for (const Int layer : s.keep_layers) {
    if (layer < 0 || layer >= count)
      fail("--keep-layers has {}, but {} has layers 0 to {}", layer, s.student, count - 1);
  }
  std::vector<Int> layers = s.keep_layers;
  // These are the nearest to even steps from the first layer to the last.
  for (Int i = 0; i < s.layers; ++i)
    layers.push_back(i == 0 ? 0 : (2 * i * (count - 1) + s.layers - 1) / (2 * (s.layers - 1)));
  return layers;
}

nn::ModelSpec student_spec(const Settings& s, Int vocab_size) {
  if (s.student.empty()) return new_student(s, vocab_size);
  nn::ModelSpec whole = read_config(s.student);
  const std::vector<Int> layers = kept_layers(s);
  if (layers.empty()) return whole;
  return at_place("--keep-layers",
                  [&] { return nn::read_spec(nn::config_with_layers(whole, layers).dump()); });
}

std::unique_ptr<nn::Decoder> start_student(const Settings& s, const nn::ModelSpec& spec) {
  manual_seed(s.seed);
  if (!fs::is_directory(s.student))
    return std::make_unique<nn::Decoder>(spec.given.dump(), s.dtype, s.device);
  const std::vector<Int> layers = kept_layers(s);
  if (layers.empty()) return nn::Decoder::load(s.student, s.dtype, s.device);
  StateDict weights = weights_of_layers(nn::load_weights(s.student), spec.names.layers, layers);
  return at_place(s.student, [&] {
    return nn::Decoder::from_state_dict(spec.given.dump(), std::move(weights), s.dtype, s.device);
  });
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
