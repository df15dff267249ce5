#pragma once
// Checks that the data and the models mean the same by an id, and chooses the student's tokenizer.

#include "models.h"

namespace distill {

using nn::Tokenizer;

/// That of --tokenizer, or an empty one. Only its special tokens may lie past `vocab_size`.
Tokenizer named_tokenizer(const Settings& settings, Int vocab_size);

/// The tokenizer that made some data, with the tokens that end their turns. Of data that do not
/// carry one, it is taken to be `teachers`.
Tokenizer tokenizer_of(const data::Source& data, const Tokenizer& teachers);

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

/// Of `data`'s, the student's `own` and the `named` one, that with which the student reads and
/// stops as it is trained.
Tokenizer tokenizer_for_student(const data::Source& data, const Tokenizer& of_data,
                                const Tokenizer& own, const Tokenizer& named);

}  // namespace distill
