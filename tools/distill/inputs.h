#pragma once

#include "checkpoint.h"
#include "student.h"
#include "tokenizer.h"

namespace distill {

/// All that a training run learns from, opened and checked before any model is loaded. It chooses
/// the settings that follow from the models: the student's shape, its ids, and the rate.
struct Inputs {
  /// `resumed` is null for a new run.
  Inputs(Settings& settings, const Checkpoint* resumed);

  data::Source source;
  std::optional<data::Source> held_out;
  std::optional<nn::ModelSpec> teacher;
  std::optional<StudentStart> start;  // A resumed run has none.
  nn::ModelSpec student;
  Json hashes;          // These are as in a Recipe.
  Tokenizer tokenizer;  // The student is saved with this, and ends the turns that it writes by it.

 private:
  const data::TeacherCache* cache() const { return std::get_if<data::TeacherCache>(&source); }
  void choose_student(Settings& settings, const Tokenizer& of_data);
  void choose_tokenizer(const Settings& settings, const Tokenizer& of_data,
                        const Checkpoint* resumed);
};

std::string checksum_of(const data::Source& source);

}  // namespace distill
