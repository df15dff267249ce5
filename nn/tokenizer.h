#pragma once

#include <fusel/io/safetensors.h>

namespace fusel::nn {

/// A tokenizer with its chat template and its stop tokens, as the files that `transformers` reads.
/// fusel runs none of it. It checks what the ids mean, and saves the files with a model.
struct Tokenizer {
  struct Token {
    std::string text;
    bool special;
  };

  /// Gives an empty one if `folder` is no folder.
  static Tokenizer read(const std::filesystem::path& folder);

  /// Whether there is a vocabulary, and not just settings.
  bool exists() const;
  bool has_chat_template() const;
  /// The tokens by id. It is empty if they are in a format other than JSON.
  std::map<std::int64_t, Token> vocabulary() const;

  /// The ids that end a generation: generation_config.json's, or else the model config's.
  std::vector<std::int64_t> stop_ids() const;
  void add_stop_ids(const std::vector<std::int64_t>& ids);

  std::string origin{};  ///< Messages name this.
  /// By their names in a model's folder. The config.json of that model may be among them, for its
  /// special tokens.
  Files files{};
};

/// Whether a file of this name, relative to a model's folder, says how it tokenizes, chats or
/// stops.
bool is_tokenizer_file(const std::string& name);

/// The names of a model folder's files, with those of its additional chat templates.
std::vector<std::string> files_in(const std::filesystem::path& folder);

}  // namespace fusel::nn
