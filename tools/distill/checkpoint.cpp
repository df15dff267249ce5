#include "checkpoint.h"

#include <fstream>

namespace distill {
namespace {

const std::string format_name = "fusel-checkpoint";

StateDict under(const std::string& prefix, const StateDict& all) {
  StateDict part;
  for (const auto& [name, x] : all) {
    if (name.starts_with(prefix)) part[name.substr(prefix.size())] = x;
  }
  return part;
}

/// Replaces the part of each name before its last dot.
StateDict renamed(const StateDict& state, const std::map<std::string, std::string>& names) {
  StateDict result;
  for (const auto& [name, x] : state) {
    const std::size_t dot = name.rfind('.');
    const auto found = names.find(name.substr(0, dot));
    if (dot == std::string::npos || found == names.end())
      fail("there is no place for optimizer.{}", name);
    result[found->second + name.substr(dot)] = x;
  }
  return result;
}

std::map<std::string, std::string> names_by_position(const nn::NamedTensors& parameters) {
  std::map<std::string, std::string> names;
  for (std::size_t i = 0; i < parameters.size(); ++i)
    names[std::to_string(i)] = parameters[i].first;
  return names;
}

}  // namespace

bool Checkpoint::is_one(const fs::path& path) {
  std::string start(1 << 20, '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start.find('"' + format_name + '"') != std::string::npos;
}

Checkpoint Checkpoint::load(const fs::path& path) {
  Archive file = load_archive(path);
  return at_place(path, [&] {
    if (file.metadata["format"] != format_name) fail("this is not a checkpoint of fusel-distill");
    const std::string& version = file.metadata["version"];
    if (version != "1" && version != "2")
      fail("its format version is {}, which is newer than this fusel's {}", brief(version),
           current_version);
    Checkpoint found{
        .version = version == "1" ? 1 : 2,
        .began_with = version == "1" || file.metadata["began_with"] == "1" ? 1 : 2,
        .recipe = at_place("its recipe", [&] { return parse_object(file.metadata["recipe"]); }),
        .model = under("model.", file.tensors),
        .optimizer = under("optimizer.", file.tensors),
        .loss = under("loss.", file.tensors),
        .files = std::move(file.files)};
    if (!member(found.recipe, "student config").is_string())
      fail("its recipe has no student config");
    if (file.metadata.contains("best"))
      found.best = at_place("its best", [&] { return parse_object(file.metadata["best"]); });
    const Tensor step = file.tensors["step"];
    const bool is_number = step.defined() && step.numel() == 1 && is_integer(step.dtype());
    found.step =
        integer_in(is_number ? Json(step.item<Int>()) : Json(), "its step", 0,
                   integer_in(member(found.recipe, "--steps"), "its --steps", 1, INT32_MAX));
    return found;
  });
}

void Checkpoint::write(OutputFile& file) const {
  Archive content{{{{"step", from_vector(std::vector{step}, {})}},
                   {{"format", format_name},
                    {"version", std::to_string(current_version)},
                    {"began_with", std::to_string(began_with)},
                    {"recipe", recipe.dump()}}},
                  files};
  if (!best.is_null()) content.metadata["best"] = best.dump();
  for (const auto& [name, x] : model) content.tensors["model." + name] = x;
  for (const auto& [name, x] : optimizer) content.tensors["optimizer." + name] = x;
  for (const auto& [name, x] : loss) content.tensors["loss." + name] = x;
  write_archive(file, content);
}

void Checkpoint::take_state(const nn::Optimizer& from, const nn::NamedTensors& positions) {
  optimizer = renamed(from.state_dict(), names_by_position(positions));
}

void Checkpoint::give_state(nn::Optimizer& to, const nn::NamedTensors& positions,
                            const nn::Module& student) const {
  std::map<std::string, std::string> numbers;
  for (const auto& [number, name] : names_by_position(positions)) numbers[name] = number;
  // Version 1 numbers the parameters in the model's order.
  const StateDict by_name =
      version == 1 ? renamed(optimizer, names_by_position(student.named_parameters())) : optimizer;
  to.load_state_dict(renamed(by_name, numbers));
}

}  // namespace distill
