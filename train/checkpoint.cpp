#include <fusel/train/detail/upgrade.h>

#include <fstream>

namespace fusel::training {
namespace {

const std::string checkpoint_format = "fusel-checkpoint";
constexpr int checkpoint_version = 3;
constexpr std::array parts{std::pair{"model.", &Checkpoint::model},
                           std::pair{"optimizer.", &Checkpoint::optimizer},
                           std::pair{"loss.", &Checkpoint::auxiliary}};

Checkpoint read_checkpoint(Archive file) {
  auto& metadata = file.metadata;
  if (metadata["format"] != checkpoint_format) fail("this is not a checkpoint of fusel-distill");
  const auto parsed = [&](const char* key) { return Json::parse(metadata[key], nullptr, false); };
  const int version = known_version(parsed("version"), checkpoint_version);
  Checkpoint found{.rng = file.tensors["rng"],
                   .config = metadata["config"],
                   .files = std::move(file.files),
                   .recipe = metadata["recipe"],
                   .command = metadata["command"],
                   .scored_on = metadata["scored_on"]};
  for (const auto& [prefix, part] : parts) {
    for (const auto& [name, x] : file.tensors) {
      if (name.starts_with(prefix)) (found.*part)[name.substr(std::strlen(prefix))] = x;
    }
  }
  if (version < checkpoint_version) {
    upgrade(found, version);
  } else {
    found.steps = integer_in(parsed("steps"), "its steps", 1, INT64_MAX);
    if (parsed("first_loss").is_number()) found.first_loss = parsed("first_loss");
    const Json hashes = parsed("hashes");
    if (!hashes.is_object() || !std::ranges::all_of(hashes, &Json::is_string))
      fail("its hashes are damaged");
    found.hashes = hashes;
  }
  const Tensor step = file.tensors["step"];
  const bool is_number = step.defined() && step.numel() == 1 && is_integer(step.dtype());
  found.step = integer_in(is_number ? Json(step.item<Int>()) : Json(), "its step", 0, found.steps);
  return found;
}

/// A run in 16 bits has each weight more exactly in the optimizer's master.
StateDict weights_for(DType dtype, const Checkpoint& checkpoint) {
  StateDict weights = checkpoint.model;
  for (auto& [name, x] : weights) {
    const auto master = checkpoint.optimizer.find(name + ".master");
    if (x.defined() && x.dtype() != dtype && master != checkpoint.optimizer.end())
      x = master->second;
  }
  return weights;
}

}  // namespace

Checkpoint Checkpoint::load(const fs::path& path) {
  if (fs::is_directory(path)) return load(path / checkpoint_name);
  Archive file = load_archive(path);
  return at_place(path, [&] { return read_checkpoint(std::move(file)); });
}

void Checkpoint::require_same(const Hashes& now) const {
  for (const auto& [name, hash] : now) {
    const auto stored = hashes.find(name);
    if (stored == hashes.end() || stored->second == hash) continue;
    if (hash.empty()) fail("it does not say where its {} is; pass that flag", name);
    if (stored->second.empty()) fail("it began without {}", name);
    if (stored->second != unknown_hash) fail("it began with another {}", name);
  }
}

bool is_checkpoint(const fs::path& path) {
  std::string start(1 << 20, '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start.find('"' + checkpoint_format + '"') != std::string::npos;
}

void write_checkpoint(const OutputFile& file, const Checkpoint& c) {
  Archive content{{{{"step", from_vector(std::vector{c.step}, {})}, {"rng", c.rng}},
                   {{"format", checkpoint_format},
                    {"version", std::to_string(checkpoint_version)},
                    {"steps", std::to_string(c.steps)},
                    {"config", c.config},
                    {"hashes", Json(c.hashes).dump()},
                    {"recipe", c.recipe},
                    {"command", c.command},
                    {"first_loss", Json(c.first_loss.value_or(NAN)).dump()},
                    {"scored_on", c.scored_on}}},
                  c.files};
  for (const auto& [prefix, part] : parts) {
    for (const auto& [name, x] : c.*part) content.tensors[prefix + name] = x;
  }
  write_archive(file, content);
}

Int export_model(const ExportOptions& o) {
  const fs::path path = o.run;
  // It takes no lock on the run, which may be going on: a checkpoint is replaced whole.
  const Checkpoint checkpoint = Checkpoint::load(path);
  if (checkpoint.config.empty() || checkpoint.model.empty() ||
      !checkpoint.model.begin()->second.defined())
    fail("{}: it has no weights of a Decoder", path.native());
  Tokenizer tokenizer{path, checkpoint.files};
  const Int ids = nn::read_spec(checkpoint.config).vocab_size;
  if (auto named = named_tokenizer(o.tokenizer, ids, o.allow_tokenizer_mismatch); named.exists()) {
    if (!o.allow_tokenizer_mismatch) require_same_ids(tokenizer, named);
    named.add_stop_ids(tokenizer.stop_ids());
    tokenizer = std::move(named);
  }

  ModelFolder folder(o.out, {o.run, o.tokenizer});
  folder.require_no_run(o.overwrite);
  const DType dtype = o.dtype.value_or(checkpoint.model.begin()->second.dtype());
  const auto model = at_place(path, [&] {
    return nn::Decoder::from_state_dict(checkpoint.config, weights_for(dtype, checkpoint), dtype);
  });
  for (const auto& [name, x] : model->state_dict()) {
    if (!is_finite(x)) fail("{}: {} is not finite in {}", path.native(), name, to_string(dtype));
  }
  model->set_tokenizer(tokenizer);
  folder.require_room_for(model->tokenizer().files, false);
  folder.save_model({*model, folder.path()}, o.overwrite);
  folder.warn_if_it_has_no_tokenizer();
  return checkpoint.step;
}

}  // namespace fusel::training
