#pragma once

#include <fusel/train/detail/background_writer.h>
#include <fusel/train/detail/model_folder.h>

namespace fusel::training {

/// Whether a file claims to be a checkpoint, however damaged it is further on.
bool is_checkpoint(const fs::path& path);
/// The caller commits the file.
void write_checkpoint(const OutputFile& file, const Checkpoint& checkpoint);

/// A training run's folder: its checkpoint, its log, the best model in `best`, and in the end the
/// last. Files change in such an order that after a kill they all belong to one run.
class RunFolder {
 public:
  /// Refuses a folder that holds anything, unless told to resume or to overwrite, or this very
  /// command has finished there.
  explicit RunFolder(const RunOptions& options);

  /// Whether the run goes on from the checkpoint.
  bool resumes() const { return resumes_; }
  bool has_own_checkpoint() const { return has_own_checkpoint_; }
  /// Whether the run that goes on has a model in `best`.
  bool has_best() const { return resumes_ && best_ && best_->has("model.safetensors"); }

  /// Refuses now what finish() or save_best() could not do.
  void require_room_for(const nn::Module& model, bool evaluates);

  /// Opens the log after the checkpoint's `step`.
  void start(Int step, const nn::Module& model);
  /// This also throws the error of a save that has failed.
  void log(const nlohmann::ordered_json& record);
  // The two saves may go on after they return. The model must live until wait() or finish().
  /// With --overwrite, this is when the earlier run goes.
  void save(Checkpoint checkpoint);
  /// Before the first checkpoint, the model is only staged.
  void save_best(const nn::Module& model);
  void wait() const { writer_.wait(); }
  void finish(const nn::Module& model);

  /// Says what the user still has, for a run that must stop.
  const char* what_stands() const;

 private:
  void write(const Checkpoint& checkpoint);
  void commit_best();

  std::vector<std::string> inputs_;
  ModelFolder folder_;
  std::optional<ModelFolder> best_;
  std::optional<StagedModel> held_best_;
  fs::path checkpoint_ = folder_.path() / checkpoint_name, log_path_ = folder_.path() / "log.jsonl";
  bool has_run_, resumes_, overwrites_, has_own_checkpoint_;
  std::shared_ptr<const Descriptor> log_;
  // An overwritten run stays until the first checkpoint. Till then, the log is written aside.
  std::shared_ptr<const OutputFile> log_aside_;
  BackgroundWriter writer_;  // It is the first to go, and so waits while the rest still stand.
};

}  // namespace fusel::training
