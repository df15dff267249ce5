#pragma once
// What a model's folder must say so that other programs read it as fusel has trained it.

#include <fusel/nn/models/spec.h>
#include <fusel/nn/tokenizer.h>

namespace fusel::nn {

/// One of a tokenizer's JSON files, or null if it has none of that name. A tokenizer.json comes
/// without its merges.
Json parse_file(const Tokenizer& tokenizer, const std::string& name);

/// The same tokenizer, in files that `transformers` 4 and 5 read alike beside a model of any
/// family. Its config.json then has just the special tokens' ids, as `model` is to be saved with.
Tokenizer portable_tokenizer(Tokenizer tokenizer, const ModelSpec& model);

/// Writes the weights with an index, the config, and the tokenizer's files. With `is_portable`, the
/// tokenizer is a result of portable_tokenizer().
void save_folder(const std::filesystem::path& folder, const ModelSpec& spec, StateDict weights,
                 const Tokenizer& tokenizer, bool is_portable);

}  // namespace fusel::nn
