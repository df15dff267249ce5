#pragma once

#include "checkpoint.h"
#include "output_folder.h"

#include <fstream>

namespace distill {

/// A training run's folder: its checkpoint, its log, the best model in `best`, and in the end the
/// last.
class RunFolder {
 public:
  /// Refuses a folder that holds anything, unless told to resume or to overwrite.
  explicit RunFolder(const Settings& settings);

  /// Whether --resume has found a checkpoint.
  bool resumes() const { return resumes_; }

  /// Refuses now what finish() could not do. `originals` are the files of the tokenizer's source.
  void require_room_for(const Files& files, const Files& originals);

  /// Opens the log after `step`.
  void start(Int step);
  void log(const nlohmann::ordered_json& record);
  /// With --overwrite, this is when the earlier run goes.
  void save(const Checkpoint& checkpoint);
  bool keeps_earlier_run() const { return keeps_earlier_run_; }
  /// The earlier run must be gone.
  void save_best(const nn::Decoder& model, const Files& files);
  void finish(const nn::Decoder& model, const Files& files);

  /// Says what the user still has, for a run that must stop.
  const char* what_stands() const;

 private:
  void claim_unlisted_model();

  OutputFolder folder_;
  std::optional<OutputFolder> best_;
  bool evaluates_;
  fs::path checkpoint_, log_path_;
  bool has_run_, resumes_;
  bool keeps_earlier_run_;  // Until the first checkpoint, the log then waits in held_log_.
  std::string held_log_;
  std::ofstream log_;
};

}  // namespace distill
