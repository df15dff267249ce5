#pragma once
// Where a student starts, and which of its parameters learn.

#include "models.h"

namespace distill {

/// What the flags say of a student that has not been trained yet.
struct StudentStart {
  /// The config of --student with the layers that are kept, or else that of a new Llama.
  /// `teacher_positions` is 0 if they are not known.
  StudentStart(const Settings& settings, Int teacher_positions);

  /// With the weights of --student, if it is a folder, and else with new ones.
  std::unique_ptr<nn::Decoder> build(const Settings& settings) const;
  /// From 0.035 / width for a whole pretrained student, up to 0.7 / width for a new one or one that
  /// has lost many layers. docs/distill.md has the evidence.
  double learning_rate() const;

  nn::ModelSpec spec;
  bool is_pretrained;
  std::vector<Int> kept;  // These layers of --student stay, in this order. Empty, all do.
  Int source_layers = 0;
};

/// The teacher's layer that ends at the same relative depth as each of `layers`, among `depth`. So
/// a copy of one of the teacher's own layers is matched with that one.
std::vector<Int> layers_as_deep(const std::vector<Int>& layers, Int depth, Int teacher_depth);

/// The same model with only its first `size` ids, and the same cut of its weights or their state.
nn::ModelSpec with_vocabulary(const nn::ModelSpec& spec, Int size);
void cut_vocabulary(StateDict& state, const nn::ModelSpec& spec, Int size);

/// Takes the gradient from each parameter that a pattern of --freeze matches.
void freeze(const nn::Decoder& student, const std::vector<std::string>& patterns);

}  // namespace distill
