#pragma once

#include "checkpoint.h"
#include "tokenizer.h"

namespace distill {

/// All that a training run learns from, opened and checked before any model is loaded.
struct Inputs {
  /// `resumed` is null for a new run. A run that has begun is not asked again to match tokenizers.
  Inputs(const Settings& settings, const Checkpoint* resumed);

  /// The settings that decide the weights, with the hashes of a checkpoint of this version.
  Json recipe(const Settings& settings, int version) const;
  /// The ids that count in the loss.
  Int vocab_size(const Settings& settings) const {
    return settings.objective.vocab_size.value_or(student.vocab_size);
  }

  std::optional<data::TeacherCache> cache;
  std::optional<data::TokenFile> tokens, held_out;
  std::optional<data::Batches> held_out_rows;
  std::optional<nn::ModelSpec> teacher;
  nn::ModelSpec student;
  /// The student is saved with `student_files`, which are made from `source_files`.
  Files student_files, source_files;
  std::vector<Int> stop_ids;  // These end a turn that the student writes.

 private:
  void choose_tokenizer(const Settings& settings, const Checkpoint* resumed);
};

/// Refuses at once a run that cannot fit the device. `time` is the longest row.
void require_room_to_train(const Inputs& inputs, Int time, const Settings& settings);

}  // namespace distill
