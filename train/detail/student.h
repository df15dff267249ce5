#pragma once
// How a student is cut from a model.

#include <fusel/train/detail/models.h>

namespace fusel::train {

/// A model of the Llama family, with more ids than whatever teaches it. The rest are cut later.
nn::ModelSpec new_llama(const StudentOptions& options, Int positions);

/// The layers of `whole` that the options keep, in order. It is empty if they keep all.
std::vector<Int> kept_layers(const StudentOptions& options, const nn::ModelSpec& whole);
/// Renames those layers' weights, and drops the others'. The names may lack the model's prefix.
StateDict weights_of_layers(const StateDict& all, const std::string& list,
                            const std::vector<Int>& layers);

/// The same model with only its first `size` ids, and the same cut of its weights or their state.
nn::ModelSpec with_vocabulary(const nn::ModelSpec& spec, Int size);
void cut_vocabulary(StateDict& state, const nn::ModelSpec& spec, Int size);

}  // namespace fusel::train
