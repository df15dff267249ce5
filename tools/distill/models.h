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

/// Refuses at once to run these models over `tokens` if they cannot fit the device.
void require_room_to_run(const std::vector<nn::ModelSpec>& models, Int tokens,
                         const Settings& settings);

/// Runs `work`, and adds the flags that help to an OutOfMemory.
void with_memory_advice(const std::function<void()>& work,
                        const char* advice = "a smaller --batch or --seq-len takes less");

}  // namespace distill
