// From the tensors of a checkpoint, as it was published, to the parameters of its text model.

#include <fusel/nn/models/spec.h>
#include <fusel/ops/views.h>

#include <algorithm>

namespace fusel::nn {
namespace {

/// The name that a text model alone would give it. It is empty for a part of a wrapper that sees
/// images, or that predicts further tokens.
std::string text_model_name(std::string name) {
  for (const auto& [from, to] :
       {std::pair{"model.language_model.", "model."}, {"language_model.", ""}}) {
    if (name.starts_with(from)) name.replace(0, std::string_view(from).size(), to);
  }
  const auto has = [&](const std::string& part) {
    return name.starts_with(part) || name.starts_with("model." + part);
  };
  constexpr std::array others{"vision_tower.", "multi_modal_projector.", "visual.", "mtp."};
  return std::ranges::any_of(others, has) ? "" : name;
}

/// Some checkpoints stack all experts in one tensor, of [experts, out, in].
void add_weight(StateDict& weights, const std::string& name, const Tensor& x) {
  const bool both = name.ends_with(".experts.gate_up_proj");
  if (!x.defined() || x.dim() != 3 || (!both && !name.ends_with(".experts.down_proj"))) {
    if (!name.empty()) weights[name] = x;
    return;
  }
  const Int half = x.size(1) / 2;
  for (Int expert = 0; expert < x.size(0); ++expert) {
    const std::string own = fmt::format("{}.{}.", name.substr(0, name.rfind('.')), expert);
    const Tensor matrix = select(x, 0, expert);
    if (both) {
      weights[own + "gate_proj.weight"] = narrow(matrix, 0, 0, half);
      weights[own + "up_proj.weight"] = narrow(matrix, 0, half, x.size(1) - half);
    } else {
      weights[own + "down_proj.weight"] = matrix;
    }
  }
}

}  // namespace

StateDict load_weights(const std::filesystem::path& folder) {
  if (std::filesystem::exists(folder / "adapter_config.json")) {
    fail(
        "{}: transformers would apply the adapter in adapter_config.json; merge it into the "
        "weights first",
        folder.native());
  }
  const Safetensors stored = load_safetensors(folder);
  StateDict weights;
  for (const auto& [name, x] : stored.tensors) add_weight(weights, text_model_name(name), x);
  for (const auto& [name, x] : stored.e4m3)
    add_weight(weights, text_model_name(name + e4m3_suffix), x);
  return weights;
}

}  // namespace fusel::nn
