#pragma once
// A whole training run. docs/distill.md describes its folder, its log, and how it stops and
// resumes.

#include <fusel/train/data_loader.h>
#include <fusel/train/trainer.h>

namespace fusel::training {

struct RunOptions {
  std::string out{};  ///< the folder of the log, the checkpoint and the model
  /// A folder that is not empty needs one of these. With `resume`, a run starts if there is none.
  bool resume = false, overwrite = false;
  double save_minutes = 5;
  std::optional<std::int64_t> save_every{};

  /// The model with the lowest loss on these is kept in out/best.
  const data::Batches* held_out = nullptr;
  /// In place of those, the batches of this source's step 0, which may depend on the model.
  BatchSource* held_out_rollouts = nullptr;
  std::optional<std::int64_t> eval_every{};

  /// Of whatever else decides the weights. A resumed run must have the same.
  Hashes hashes{};
  std::string recipe{};  ///< any text, which the checkpoint keeps
  /// Text for out/run.toml, which is written with a checkpoint unless the user has edited it.
  std::string config{};
  /// A finished run with the same command is done, and needs neither `resume` nor `overwrite`.
  std::string command{};
  std::vector<std::string> inputs{};  ///< paths that `out` must not be
  /// The first rank calls it when all has been checked, before anything is written.
  std::function<void()> on_start{};
};

inline std::int64_t default_eval_every(std::int64_t steps) {
  return std::min<std::int64_t>(200, (steps + 3) / 4);
}

struct Outcome {
  bool finished = false;  ///< It is false if a signal has stopped the run, after a checkpoint.
  std::int64_t step = 0;
  std::optional<double> best_loss{};
};

class RunFolder;

/// A locked folder, for a program that builds its model from the checkpoint.
struct OpenRun {
  /// Every rank calls it. It reads the options `out`, `resume`, `overwrite`, `command` and
  /// `inputs`.
  OpenRun(const RunOptions& options, const dist::Ranks& ranks);

  std::optional<Checkpoint> resumed;
  std::shared_ptr<RunFolder> folder;  ///< on the first rank
};

/// Trains to the source's last step, and saves the model. A Decoder is saved for `transformers`,
/// with its tokenizer, and any other module as its state_dict(). Every rank calls it.
Outcome fit(Trainer& trainer, BatchSource& source, const RunOptions& options,
            std::optional<OpenRun> run = {});

}  // namespace fusel::training
