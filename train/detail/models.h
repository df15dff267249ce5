#pragma once
// What is done with a model's config before its weights are loaded.

#include <fusel/nn/models/spec.h>
#include <fusel/train/detail/common.h>

namespace fusel::training {

/// Reads a config.json, or the one in a model's folder.
nn::ModelSpec read_config(const fs::path& path, bool quantized = false);

inline std::unique_ptr<nn::Decoder> load_teacher(const InferenceOptions& o) {
  return (o.fp8_teacher ? nn::Decoder::load_fp8 : nn::Decoder::load)(o.model, o.dtype, o.device);
}

/// A hash of a model's config and all its weights, or of a config file. It is empty for no path.
std::string model_hash(const fs::path& path);
std::string checksum_of(const data::Source& source);

/// Throws at a stream.
void require_prompts(const data::TokenFile& file);
/// Refuses rows of `time` tokens if the model has fewer positions. `whose` names it.
void require_positions(const nn::ModelSpec& model, const char* whose, Int time, Int seq_len);

/// A model with only its first `size` ids, and the same cut of its weights or their state.
nn::ModelSpec with_vocabulary(const nn::ModelSpec& spec, Int size);
void cut_vocabulary(StateDict& state, const nn::ModelSpec& spec, Int size);

/// Prunes the model in a folder, on a sample of the data. The result is on the CPU.
struct PrunedModel : nn::Pruned {
  double kl;  // from the original, on tokens that pruning has not seen if there are enough
  std::string summary;
};
PrunedModel prune_on(const data::Source& source, const InferenceOptions& options,
                     const nn::PrunedSize& size);
/// The share of its original's layer weights that a model from `prune` has. It is 1 for any other.
double pruned_share(const fs::path& folder);

/// Chooses seq_len and batch_size for running these models over `source`, and refuses at once what
/// cannot fit the device.
data::BatchOptions plan_inference(const std::vector<nn::ModelSpec>& models,
                                  const data::TokenFile& source, const InferenceOptions& options);

}  // namespace fusel::training
