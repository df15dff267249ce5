#pragma once
// What the commands learn of a model before they load it.

#include <fusel/nn/models/spec.h>

#include "commands.h"

namespace distill {

/// Reads a config.json, or the one in a model's folder.
nn::ModelSpec read_config(const fs::path& path);

/// A hash of a model's config and all its weights.
std::string model_hash(const fs::path& folder);

/// The hash by which caches and checkpoints from before there were checksums name their inputs. It
/// only samples a folder's files, so it serves for nothing but resuming those.
std::string sampled_hash(const fs::path& path, std::optional<int> token_bits = {});

/// Refuses rows of `time` tokens if the model has fewer positions. `whose` names it.
void require_positions(const nn::ModelSpec& model, const char* whose, Int time,
                       const Settings& settings);

/// An upper estimate of the bytes for each token in a forward pass that keeps no history.
double inference_bytes_per_token(const nn::ModelSpec& model, DType dtype);
/// The bytes that a command may plan to fill, beyond what it holds now.
double memory_budget(Device device);

/// Chooses --seq-len and --batch for a command that only runs these models over `source`, and
/// refuses at once what cannot fit the device.
void plan_inference(const std::vector<nn::ModelSpec>& models, const data::TokenFile& source,
                    Settings& settings);

/// Runs `work`, and adds the flags that help to an OutOfMemory.
void with_memory_advice(const std::function<void()>& work,
                        const char* advice = "a smaller --batch or --seq-len takes less");

}  // namespace distill
