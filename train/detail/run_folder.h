#pragma once

#include <fusel/train/detail/background_writer.h>
#include <fusel/train/detail/model_folder.h>

#include <fstream>
#include <mutex>

namespace fusel::training {

/// Whether a file claims to be a checkpoint, however damaged it is further on.
bool is_checkpoint(const fs::path& path);
/// The caller commits the file.
void write_checkpoint(OutputFile& file, const Checkpoint& checkpoint);

inline std::string hash_of_command(const RunOptions& options) {
  return options.command.empty() ? "" : hash_of(options.command);
}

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
  void open_log();
  void write(const Checkpoint& checkpoint);
  void commit_best();

  std::vector<std::string> inputs_;
  ModelFolder folder_;
  std::optional<ModelFolder> best_;
  std::optional<StagedModel> held_best_;
  fs::path checkpoint_, log_path_;
  bool has_run_, resumes_, has_own_checkpoint_;
  bool keeps_earlier_run_;  // Until the first checkpoint, the log then waits in held_log_.
  std::string held_log_;
  std::ofstream log_;
  std::mutex log_mutex_;     // It guards those three.
  BackgroundWriter writer_;  // It is the first to go, and so waits while the rest still stand.
};

}  // namespace fusel::training
