#pragma once
// All that knows how earlier releases stored a run or a cache.

#include <fusel/train/detail/run_folder.h>

namespace fusel::training {

/// Stands for an input that version 1 had, and hashed only samples of.
inline const std::string unknown_hash = "unknown";

/// Brings a checkpoint of version 1 or 2 to today's form, as it loads.
void upgrade(Checkpoint& old, int version);

/// Version 1 wrote no manifest. Its model's files are those that agree with its checkpoint, or with
/// the folder that the tokenizer came from.
void upgrade(ModelFolder& folder, const nn::Tokenizer& tokenizer);

/// The hash by which caches from before there were checksums name a model or a token file.
std::string version_1_hash(const fs::path& path, std::optional<int> token_bits = {});

}  // namespace fusel::training
