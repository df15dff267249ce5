#include <fusel/train/detail/model_folder.h>

namespace fusel::training {
namespace {

using nn::files_in, nn::is_tokenizer_file;

const std::string manifest_format = "fusel-model-files";

/// Whether a file of this name makes its folder a Hugging Face model.
bool is_model_file(std::string_view name) {
  const bool weights = name.starts_with("model") || name.starts_with("pytorch_model") ||
                       name.starts_with("adapter_model");
  return name == "config.json" || name == "pruning.json" ||
         (weights && (name.ends_with(".safetensors") || name.ends_with(".bin") ||
                      name.ends_with(".index.json")));
}

std::string file_hash(const fs::path& path) {
  return fs::is_regular_file(path) ? hash_of(MappedFile(path).text()) : "";
}

fs::path checked_output(const fs::path& path, const std::vector<std::string>& inputs) {
  std::error_code absent;
  for (const std::string& input : inputs) {
    for (const fs::path& output : {path, path / "config.json"}) {
      if (fs::equivalent(input, output, absent))
        fail("{}: this output is also an input", output.native());
    }
  }
  return path;
}

}  // namespace

void refuse_foreign(const fs::path& file) {
  fail(
      "{}: fusel did not write this file, or it has changed or is damaged; move it, or choose "
      "another --out",
      file.native());
}

void refuse_model_in(const fs::path& folder) {
  for (const std::string& name : files_in(folder)) {
    if (is_model_file(name) || name == checkpoint_name)
      fail("{}: this folder holds a model ({}); choose another --out", folder.native(), name);
  }
}

ModelFolder::ModelFolder(const fs::path& path, const std::vector<std::string>& inputs)
    : path_(checked_output(path, inputs)), lock_(lock_folder(path_)) {
  const OutputFile trial(path_ / "config.json");  // A read-only folder should show at once.
  if (!has_manifest()) return;
  const Json manifest = read_object(path_ / manifest_name);
  if (member(manifest, "format") != manifest_format || member(manifest, "version") != 1)
    fail("{}: this is no manifest of version 1", (path_ / manifest_name).native());
  for (const auto& file : member(manifest, "files").items()) {
    for (const Json& hash : file.value()) {
      if (hash.is_string()) hashes_[file.key()].insert(hash.get<std::string>());
    }
  }
}

bool ModelFolder::is_ours(const std::string& name) const {
  return hashes_.contains(name) && hashes_.at(name).contains(file_hash(path_ / name));
}

void ModelFolder::claim(const std::string& name) { hashes_[name].insert(file_hash(path_ / name)); }

void ModelFolder::require_room_for(const Files& files, bool has_run) const {
  for (const std::string& name : files_in(path_)) {
    if ((!is_model_file(name) && !is_tokenizer_file(name)) || is_ours(name)) continue;
    if (is_model_file(name)) refuse_foreign(path_ / name);
    const auto ours = files.find(name);
    if (ours != files.end() ? hash_of(ours->second) != file_hash(path_ / name)
                            : !has_run && hashes_.empty())
      refuse_foreign(path_ / name);
  }
}

void ModelFolder::require_no_run(bool overwrite) const {
  if (has(checkpoint_name) || has("log.jsonl"))
    fail("{}: this folder holds a run; choose another --out", path_.native());
  if (!fs::is_empty(path_) && !has_manifest() && !overwrite)
    fail("{}: the folder is not empty; pass --overwrite", path_.native());
}

void ModelFolder::write_manifest() const {
  write_atomically(
      path_ / manifest_name,
      Json{{"format", manifest_format}, {"version", 1}, {"files", hashes_}}.dump(2) + '\n');
}

void ModelFolder::remove_model() {
  for (const std::string& name : files_in(path_)) {
    if (is_ours(name)) fs::remove(path_ / name);
  }
  hashes_.clear();
  fs::remove(path_ / manifest_name);
}

StagedModel::StagedModel(const nn::Module& model, const fs::path& parent, const StateDict& weights)
    : files(tokenizer_of(model).files),
      path(parent / fmt::format(".model{}", partial_suffix)),
      remover(nullptr, [folder = path](void*) {
        std::error_code ignored;
        fs::remove_all(folder, ignored);
      }) {
  make_folder(path);
  const auto* decoder = dynamic_cast<const nn::Decoder*>(&model);
  decoder != nullptr ? decoder->save(path, weights)
                     : save_safetensors(path / "model.safetensors", {weights});
}

void ModelFolder::save_model(const StagedModel& model, bool may_replace) {
  const Files& files = model.files;
  const fs::path& staging = model.path;
  require_room_for(files, true);  // The user may have added a file during the run.
  for (const auto& [name, bytes] : files) {
    if (is_tokenizer_file(name) && has(name) && !is_ours(name)) fs::remove(staging / name);
  }

  // While files are being renamed the manifest lists both the old and the new, in case of a crash.
  decltype(hashes_) staged;
  for (const std::string& name : files_in(staging)) {
    if (fs::is_regular_file(staging / name)) staged[name] = {file_hash(staging / name)};
  }
  const auto is_there = [&](const auto& file) {
    return file.second.contains(file_hash(path_ / file.first));
  };
  if (staged == hashes_ && std::ranges::all_of(staged, is_there)) return;
  for (const auto& [name, earlier] : hashes_) {
    if (!may_replace && (!staged.contains(name) || staged[name] != earlier))
      fail("{}: the folder has another model; pass --overwrite", path_.native());
  }
  for (const auto& [name, hash] : staged) hashes_[name].insert(*hash.begin());
  write_manifest();
  for (const std::string& name : files_in(path_)) {
    if (staged.contains(name) || files.contains(name)) continue;
    if (is_ours(name)) {
      fs::remove(path_ / name);
    } else if (is_tokenizer_file(name)) {
      say("warning: {} is not from this run, and stays beside its model\n",
          (path_ / name).native());
    }
  }
  // The weights come last, so a folder that has them has all.
  const std::string weights = "model.safetensors";
  for (const auto& [name, hash] : staged) {
    make_folder((path_ / name).parent_path());
    if (name != weights) fs::rename(staging / name, path_ / name);
  }
  fs::rename(staging / weights, path_ / weights);
  hashes_ = staged;
  write_manifest();
}

void ModelFolder::warn_if_it_has_no_tokenizer() const {
  if (has("config.json") && !Tokenizer::read(path_).exists())
    say("warning: the model has no tokenizer; fusel-distill export --tokenizer DIR adds one\n");
}

}  // namespace fusel::training
