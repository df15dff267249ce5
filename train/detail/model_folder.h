#pragma once

#include <fusel/train/detail/tokenizers.h>

#include <set>

namespace fusel::training {

inline const std::string manifest_name = ".fusel-files.json",
                         checkpoint_name = "checkpoint.safetensors";

/// A model that is written aside, so that a full disk leaves an earlier one as it was.
struct StagedModel {
  StagedModel(const nn::Module& model, const fs::path& parent)
      : StagedModel(model, parent, model.state_dict()) {}
  StagedModel(const nn::Module& model, const fs::path& parent, const StateDict& weights);

  Files files;  // of its tokenizer
  fs::path path;
  std::shared_ptr<void> remover;
};

/// The owner of a folder that a model is saved to. It replaces or deletes a file only if it can
/// tell that fusel wrote it, for which it keeps the hashes of the model's files in a manifest.
class ModelFolder {
 public:
  /// Locks the folder, which must be none of `inputs`.
  ModelFolder(const fs::path& path, const std::vector<std::string>& inputs);

  const fs::path& path() const { return path_; }
  bool has(const std::string& name) const { return fs::exists(fs::symlink_status(path_ / name)); }
  bool has_manifest() const { return has(manifest_name); }

  /// Takes a file, as it is now, for one that fusel wrote.
  void claim(const std::string& name);
  /// Refuses a folder with another model, or where saving these files would replace one that fusel
  /// did not write. Only a folder that is ours already may have other tokenizer files.
  void require_room_for(const Files& files, bool has_run) const;

  /// Refuses a folder with a run, or with files that are not a saved model's unless `overwrite`.
  void require_no_run(bool overwrite) const;

  /// Unless it `may_replace` an earlier model, it only adds what that lacks, and refuses another.
  void save_model(const StagedModel& model, bool may_replace = true);
  void warn_if_it_has_no_tokenizer() const;
  void remove_model();

 private:
  bool is_ours(const std::string& name) const;
  void write_manifest() const;

  fs::path path_;
  std::shared_ptr<void> lock_;
  std::map<std::string, std::set<std::string>> hashes_;  // Each file may have either of two.
};

[[noreturn]] void refuse_foreign(const fs::path& file);
/// Refuses a folder in which a file would be taken for a model's weights.
void refuse_model_in(const fs::path& folder);

}  // namespace fusel::training
