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

/// Some checkpoints stack all experts in one tensor, of [experts, out, in], and so their scales.
/// This gives each expert's parts by their names, or else the tensor as it is.
StateDict unstacked(const std::string& name, const Tensor& x) {
  if (name.empty()) return {};
  for (const std::string map : {"gate_up_proj", "down_proj"}) {
    const std::size_t at = name.find(".experts." + map);
    if (at == std::string::npos) continue;
    if (!x.defined()) return {};  // Its bytes in FP8 stand for it.
    if (x.dim() != 3) fail("{} is {}, but must have a matrix for each expert", name, x.shape());
    const std::string suffix = name.substr(name.find(map, at) + map.size());
    const Int half = x.size(1) / 2;
    StateDict parts;
    for (Int expert = 0; expert < x.size(0); ++expert) {
      const auto add = [&](const char* own, Int first, Int end) {
        parts[fmt::format("{}.experts.{}.{}.weight{}", name.substr(0, at), expert, own, suffix)] =
            slice(select(x, 0, expert), 0, first, end);
      };
      if (map == "down_proj") {
        add("down_proj", 0, x.size(1));
      } else {
        add("gate_proj", 0, half), add("up_proj", half, x.size(1));
      }
    }
    return parts;
  }
  return {{name, x}};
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
  for (const auto& [name, x] : stored.tensors) weights.merge(unstacked(text_model_name(name), x));
  for (const auto& [name, x] : stored.e4m3) {
    for (const auto& [own, bytes] : unstacked(text_model_name(name), x))
      weights[own] = {}, weights[own + e4m3_suffix] = bytes;
  }
  return weights;
}

}  // namespace fusel::nn
