#include "checkpoint.h"

#include "student.h"

#include <fstream>

namespace distill {
namespace {

const std::string format_name = "fusel-checkpoint";
constexpr int checkpoint_version = 3;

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

Recipe read_recipe(const Json& stored) {
  const Json &flags = member(stored, "flags"), &config = member(stored, "config");
  if (!flags.is_object() || !config.is_string()) fail("it has no flags, or no student config");
  return {flags,
          member(stored, "hashes"),
          member(stored, "command").is_string() ? stored["command"] : "",
          integer_in(member(stored, "step_rows"), "step_rows", 1, INT64_MAX),
          config,
          member(stored, "start")};
}

/// Versions 1 and 2 have one flat object, without paths, and without the flags that were not used.
Recipe upgrade_recipe(Json flags, int version) {
  if (!member(flags, "student config").is_string()) fail("it has no student config");
  Recipe recipe{.config = flags["student config"]};
  for (const char* input : {"--student", "--teacher", "--tokens or --cache"}) {
    // Version 1 hashed only samples, so all that is known is that there was such an input.
    recipe.hashes[input] = version == 1 && member(flags, input) != "" ? Json() : flags[input];
    flags.erase(input);
  }
  if (recipe.hashes["--student"] == "") recipe.hashes["--student"] = Json();  // a config, or none
  recipe.step_rows = integer_in(member(flags, "--batch"), "--batch", 1, INT32_MAX) *
                     integer_in(member(flags, "--accumulate"), "--accumulate", 1, INT32_MAX);
  flags.erase("--batch");
  flags.erase("student config");
  const nn::ModelSpec student = nn::read_spec(recipe.config);
  if (member(flags, "--vocab-size") == 0) flags["--vocab-size"] = student.vocab_size;
  recipe.flags = {{"--layers", student.layers.size()},
                  {"--width", student.hidden_size},
                  {"--heads", student.layers[0].attention.num_heads},
                  {"--keep-layers", Json::array()},
                  {"--freeze", Json::array()},
                  {"--hidden-weight", 0},
                  {"--on-policy", 0},
                  {"--step-tokens", nullptr}};
  recipe.flags.update(flags);
  return recipe;
}

void upgrade_tensors(Checkpoint& old, int version) {
  if (version == 1) {  // It numbers the optimizer's state in the model's order.
    const auto model = nn::Decoder::from_state_dict(old.recipe.config, old.model);
    old.optimizer = renamed(old.optimizer, names_by_position(model->named_parameters()));
  }
  // The student kept the ids past --vocab-size, though they were never trained.
  const nn::ModelSpec student = nn::read_spec(old.recipe.config);
  const Int trained = integer_in(member(old.recipe.flags, "--vocab-size"), "its --vocab-size", 1,
                                 student.vocab_size);
  old.recipe.config = with_vocabulary(student, trained).given.dump();
  for (StateDict* state : {&old.model, &old.optimizer}) cut_vocabulary(*state, student, trained);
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
    const Json version = Json::parse(file.metadata["version"], nullptr, false);
    if (!version.is_number_integer() || version < 1 || version > checkpoint_version)
      fail("its format version is {}, and this fusel reads up to {}",
           brief(file.metadata["version"]), checkpoint_version);
    const auto recipe = [&] {
      const Json stored = parse_object(file.metadata["recipe"]);
      return version < 3 ? upgrade_recipe(stored, version) : read_recipe(stored);
    };
    Checkpoint found{.recipe = at_place("its recipe", recipe),
                     .model = under("model.", file.tensors),
                     .optimizer = under("optimizer.", file.tensors),
                     .loss = under("loss.", file.tensors),
                     .files = std::move(file.files)};
    if (version < 3) upgrade_tensors(found, version);
    const Tensor step = file.tensors["step"];
    const bool is_number = step.defined() && step.numel() == 1 && is_integer(step.dtype());
    found.step =
        integer_in(is_number ? Json(step.item<Int>()) : Json(), "its step", 0,
                   integer_in(member(found.recipe.flags, "--steps"), "its --steps", 1, INT32_MAX));
    return found;
  });
}

void Checkpoint::write(OutputFile& file) const {
  const Json stored{{"flags", recipe.flags},     {"hashes", recipe.hashes},
                    {"command", recipe.command}, {"step_rows", recipe.step_rows},
                    {"config", recipe.config},   {"start", recipe.start}};
  Archive content{{{{"step", from_vector(std::vector{step}, {})}},
                   {{"format", format_name},
                    {"version", std::to_string(checkpoint_version)},
                    {"recipe", to_text(stored)}}},
                  files};
  for (const auto& [name, x] : model) content.tensors["model." + name] = x;
  for (const auto& [name, x] : optimizer) content.tensors["optimizer." + name] = x;
  for (const auto& [name, x] : loss) content.tensors["loss." + name] = x;
  write_archive(file, content);
}

void Checkpoint::take_state(const nn::Optimizer& from, const nn::NamedTensors& positions) {
  optimizer = renamed(from.state_dict(), names_by_position(positions));
}

void Checkpoint::give_state(nn::Optimizer& to, const nn::NamedTensors& positions) const {
  std::map<std::string, std::string> numbers;
  for (const auto& [number, name] : names_by_position(positions)) numbers[name] = number;
  to.load_state_dict(renamed(optimizer, numbers));
}

}  // namespace distill
