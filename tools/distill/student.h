#pragma once
// Where a student starts, and which of its parameters learn.

#include "models.h"

namespace distill {

/// The config of --student with the layers that are kept, or else that of a new Llama with this
/// vocabulary.
nn::ModelSpec student_spec(const Settings& settings, Int vocab_size);

/// The layers of --student that are kept, in their new order. It is empty if none were asked for.
std::vector<Int> kept_layers(const Settings& settings);

/// With the weights of --student, if it is a folder, and else with new ones.
std::unique_ptr<nn::Decoder> start_student(const Settings& settings, const nn::ModelSpec& spec);

/// Takes the gradient from each parameter that a pattern of --freeze matches.
void freeze(const nn::Decoder& student, const std::vector<std::string>& patterns);

}  // namespace distill
