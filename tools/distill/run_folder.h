#pragma once

#include "checkpoint.h"
#include "output_folder.h"

#include <fstream>

namespace distill {

/// A training run's folder: its checkpoint, its log, the best model in `best`, and in the end the
/// last. Files change in such an order that after a kill they all belong to one run.
class RunFolder {
 public:
  /// Refuses a folder that holds anything, unless told to resume or to overwrite, or this very
  /// command has finished there.
  explicit RunFolder(const Settings& settings);

  /// Whether the run goes on from the checkpoint.
  bool resumes() const { return resumes_; }
  bool has_own_checkpoint() const { return has_own_checkpoint_; }
  /// Whether the run that goes on has a model in `best`.
  bool has_best() const;

  /// Refuses now what finish() or save_best() could not do. `originals` are the files of the
  /// tokenizer's source.
  void require_room_for(const Files& files, const Files& originals, const Settings& settings);

  /// Opens the log after the checkpoint's `step`.
  void start(Int step);
  void log(const nlohmann::ordered_json& record);
  /// With --overwrite, this is when the earlier run goes.
  void save(const Checkpoint& checkpoint);
  /// Before the first checkpoint, the model waits for it in the host's memory.
  void save_best(const nn::Decoder& model);
  void finish(const nn::Decoder& model);

  /// Says what the user still has, for a run that must stop.
  const char* what_stands() const;

 private:
  void claim_unlisted_model();
  void open_log();

  OutputFolder folder_;
  std::optional<OutputFolder> best_;
  std::unique_ptr<nn::Decoder> held_best_;
  fs::path checkpoint_, log_path_;
  bool has_run_, resumes_, has_own_checkpoint_;
  bool keeps_earlier_run_;  // Until the first checkpoint, the log then waits in held_log_.
  std::string held_log_;
  std::ofstream log_;
};

}  // namespace distill
