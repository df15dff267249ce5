#pragma once
// Checks that the data and the models mean the same by an id, and chooses the student's tokenizer.

#include <fusel/train/detail/models.h>

namespace fusel::training {

using nn::Tokenizer;

/// That of a folder, or an empty one. Only its special tokens may lie past `vocab_size`.
Tokenizer named_tokenizer(const std::string& folder, Int vocab_size, bool allow_mismatch);

/// The tokenizer that made some data, with the tokens that end their turns. Of data that do not
/// carry one, it is taken to be `of_teacher`.
Tokenizer tokenizer_of(const data::Source& data, const Tokenizer& of_teacher);

/// A Decoder's, and an empty one for any other module.
Tokenizer tokenizer_of(const nn::Module& model);

/// Refuses tokenizers that give an id to different tokens. Either may have extra added tokens,
/// and special ones may differ in name.
void require_same_ids(const Tokenizer& a, const Tokenizer& b);
/// The same for a cache, or a file from fusel-prepare.
void require_same_ids(const data::Source& data, const Tokenizer& tokenizer);

struct Vocabulary {
  Int size;
  Tokenizer tokenizer;
};

/// The ids that count between two models: those that are `asked` for, or else the fewer, if a
/// tokenizer shows that the others are padding.
Int shared_vocabulary(const Vocabulary& student, const Vocabulary& teacher,
                      std::optional<Int> asked);

/// Of `data`'s, the student's `own` and the `named` one, that with which the student reads and
/// stops as it is trained.
Tokenizer tokenizer_for_student(const data::Source& data, const Tokenizer& of_data,
                                const Tokenizer& own, const Tokenizer& named);

}  // namespace fusel::training
