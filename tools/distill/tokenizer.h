#pragma once
// A model's tokenizer, as the files that `transformers` reads. fusel runs none of it: it only
// checks that two parties mean the same by an id, and hands the files on to the student.

#include "models.h"

namespace distill {

/// Whether a file of this name, relative to a model's folder, says how it tokenizes, chats or
/// stops.
bool is_tokenizer_file(const std::string& name);

/// The names of a folder's files, with those of its additional chat templates.
std::vector<std::string> files_in(const fs::path& folder);

struct Tokenizer {
  /// Gives an empty one if `folder` is no folder.
  static Tokenizer read(const fs::path& folder);

  /// That of --tokenizer, or an empty one. Only its special tokens may lie past `vocab_size`.
  static Tokenizer named(const Settings& settings, Int vocab_size);

  /// Whether there is a vocabulary, and not just settings.
  bool exists() const;

  bool has_chat_template() const;
  /// The ids that end a generation: generation_config.json's, or else the model config's.
  std::vector<Int> stop_ids() const;

  std::string origin{};  // Messages name this.
  Files files{};         // The model's config.json is among them, for its special tokens.
};

/// Refuses tokenizers that give an id to different tokens. Either may have extra added tokens,
/// and special ones may differ in name.
void require_same_ids(const Tokenizer& a, const Tokenizer& b, const Settings& settings);
/// The same for a cache, or a file from fusel-prepare.
void require_same_ids(const data::Source& data, const Tokenizer& tokenizer,
                      const Settings& settings);

struct Vocabulary {
  Int size;
  Tokenizer tokenizer;
};

/// The ids that count between two models: those of --vocab-size, or else the fewer, if a tokenizer
/// shows that the others are padding.
Int shared_vocabulary(const Vocabulary& student, const Vocabulary& teacher,
                      const Settings& settings);

/// The files that a student is saved with. They are `source`'s, but the student's own
/// generation_config.json wins. Under "config.json" are the fields to add to the student's config.
Files files_for_student(const nn::ModelSpec& student, const Tokenizer& own,
                        const Tokenizer& source);

/// Makes a student that is saved with `files` stop at these ids.
void set_stop_ids(Files& files, const std::vector<Int>& ids);

}  // namespace distill
