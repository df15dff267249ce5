#pragma once

#include "commands.h"

namespace distill {

/// The term of --hidden-weight: 1 - cos(student's state, teacher's state), averaged over the
/// student's layers. Each is matched with its entry of --teacher-layers.
class HiddenTerm : public nn::Module {
 public:
  HiddenTerm(const nn::Decoder& student, const nn::Decoder& teacher, const Settings& settings);

  /// Its sum over the positions that have a label, from the states of the two lists of layers.
  Tensor operator()(const std::vector<Tensor>& own, const std::vector<Tensor>& theirs,
                    const Tensor& labels) const;

  std::vector<Int> student_layers, teacher_layers;

 private:
  Tensor projection_;  // All layers share it. It is undefined if the two widths are equal.
};

}  // namespace distill
