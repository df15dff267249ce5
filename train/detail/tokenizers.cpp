#include <fusel/train/detail/tokenizers.h>

#include <unordered_map>

namespace fusel::training {
namespace {

using Token = Tokenizer::Token;

[[noreturn]] void refuse_mismatch(const std::string& cause) {
  fail("{}; the tokenizers differ, so pass --allow-tokenizer-mismatch only if that is meant",
       cause);
}

/// Whether the data are windows of running text, and not conversations or whole texts.
bool is_running_text(const data::Source& data) {
  if (const auto* file = std::get_if<data::TokenFile>(&data)) return file->documents() == 0;
  const data::CacheInfo& info = std::get<data::TeacherCache>(data).info();
  return !info.documents && info.source.starts_with("teacher ");  // as `cache` names its own
}

/// The special tokens in which a tenth or more of the first answers end. Imports and older files
/// do not say which tokens end a turn.
std::vector<Int> ends_of_turns(const data::Source& data, const Tokenizer& tokenizer) {
  std::map<Int, Int> counts;
  for (Int number = 0; number < std::min<Int>(documents_in(data), 200); ++number) {
    const auto [tokens, counted] = document_in(data, number);
    for (std::size_t i = 0; i < tokens.size(); ++i) {
      if (counted[i] && (i + 1 == tokens.size() || !counted[i + 1])) ++counts[tokens[i]];
    }
  }
  std::map<Int, Token> vocabulary = tokenizer.vocabulary();
  Int turns = 0;
  for (const auto& [id, count] : counts) turns += count;
  std::vector<Int> ends;
  for (const auto& [id, count] : counts) {
    if (vocabulary[id].special && 10 * count >= turns) ends.push_back(id);
  }
  return ends;
}

}  // namespace

Tokenizer named_tokenizer(const std::string& folder, Int vocab_size, bool allow_mismatch) {
  if (folder.empty()) return {};
  Tokenizer tokenizer = Tokenizer::read(folder);
  if (!tokenizer.exists()) fail("{}: this is no folder with a tokenizer", folder);
  for (const auto& [id, token] : tokenizer.vocabulary()) {
    if (id < vocab_size || token.special || allow_mismatch) continue;
    refuse_mismatch(fmt::format("{} gives {} the id {}, but the vocabulary has {} ids", folder,
                                brief(token.text), id, vocab_size));
  }
  return tokenizer;
}

Tokenizer tokenizer_of(const data::Source& data, const Tokenizer& of_teacher) {
  const auto* file = std::get_if<data::TokenFile>(&data);
  if (file == nullptr)
    return {"the teacher of " + name_of(data), std::get<data::TeacherCache>(data).teacher_files()};
  if (file->provenance().tokenizer_files.empty()) return of_teacher;
  Tokenizer made{file->name(), file->provenance().tokenizer_files};
  for (const char* name : {"config.json", "generation_config.json"}) {
    if (of_teacher.files.contains(name)) made.files[name] = of_teacher.files.at(name);
  }
  made.add_stop_ids(file->provenance().stop_ids);
  return made;
}

Tokenizer tokenizer_of(const nn::Module& model) {
  const auto* decoder = dynamic_cast<const nn::Decoder*>(&model);
  return decoder != nullptr ? decoder->tokenizer() : Tokenizer{};
}

void require_same_ids(const Tokenizer& a, const Tokenizer& b) {
  if (!a.exists() || !b.exists() || a.files == b.files) return;
  const std::map<Int, Token> first = a.vocabulary(), second = b.vocabulary();
  std::unordered_map<std::string_view, Int> ids;
  for (const auto& [id, token] : second) ids[token.text] = id;
  for (const auto& [id, token] : first) {
    const auto same_id = second.find(id);
    if (same_id != second.end() && same_id->second.text == token.text) continue;
    // A chat model may give a name to a special token that its base model only reserves.
    if (same_id != second.end() && !(token.special && same_id->second.special)) {
      refuse_mismatch(fmt::format("id {} is {} for {}, but {} for {}", id, brief(token.text),
                                  a.origin, brief(same_id->second.text), b.origin));
    }
    // Llama 3 numbers its reserved tokens anew when it names some of them.
    const bool reserved = token.special && token.text.find("reserved") != std::string::npos;
    if (const auto other = ids.find(token.text); other != ids.end() && !reserved) {
      refuse_mismatch(fmt::format("{} has id {} for {}, but {} for {}", brief(token.text), id,
                                  a.origin, other->second, b.origin));
    }
  }
}

void require_same_ids(const data::Source& data, const Tokenizer& tokenizer) {
  const Tokenizer carried = tokenizer_of(data, {});
  if (carried.exists() || std::holds_alternative<data::TeacherCache>(data))
    return require_same_ids(carried, tokenizer);
  const auto& tokens = std::get<data::TokenFile>(data);
  const std::optional<data::TokenizerMark>& mark = tokens.provenance().mark;
  if (!mark) return;
  std::map<Int, Token> vocabulary = tokenizer.vocabulary();
  if (vocabulary.empty()) return;
  std::vector<bool> used(mark->base_size);
  constexpr Int block = 1 << 16;
  for (Int first = 0; first < tokens.size(); first += block) {
    for (const Int id : tokens.read(first, std::min(block, tokens.size() - first), INT64_MAX)) {
      if (id < mark->base_size) used[id] = true;
    }
  }
  std::string lines;
  for (Int id = 0; id < mark->base_size; ++id) {
    if (used[id]) lines += fmt::format("{} {}\n", id, vocabulary[id].text);
  }
  if (hash_of(lines) == mark->hash) return;
  refuse_mismatch(fmt::format("{} was prepared for {}, and its ids mean other tokens for {}",
                              tokens.name(), brief(mark->name), tokenizer.origin));
}

Int shared_vocabulary(const Vocabulary& student, const Vocabulary& teacher,
                      std::optional<Int> asked) {
  const Int fewer = std::min(student.size, teacher.size), size = asked.value_or(fewer);
  if (size > fewer) {
    fail("--vocab-size is {}, but the {} has a vocabulary of {}", size,
         fewer == student.size ? "student" : "teacher", fewer);
  }
  if (asked || student.size == teacher.size) return size;
  // A teacher may have more special tokens, but a student must keep all that its tokenizer gives.
  const std::map<Int, Token> own = student.tokenizer.vocabulary(),
                             taught = teacher.tokenizer.vocabulary();
  const bool is_padding = !(own.empty() && taught.empty()) &&
                          own.lower_bound(size) == own.lower_bound(student.size) &&
                          std::all_of(taught.lower_bound(size), taught.end(),
                                      [](const auto& entry) { return entry.second.special; });
  if (is_padding) return size;
  fail(
      "the teacher has a vocabulary of {} and the student of {}, and no tokenizer shows that the "
      "rest is padding; --vocab-size gives the ids that count",
      teacher.size, student.size);
}

Tokenizer tokenizer_for_student(const data::Source& data, const Tokenizer& of_data,
                                const Tokenizer& own, const Tokenizer& named) {
  // Plain text says nothing of how to chat, so a student that knows a way keeps it.
  const bool keeps_own =
      own.exists() && (!of_data.exists() || is_running_text(data) ||
                       (own.has_chat_template() && !of_data.has_chat_template()));
  Tokenizer chosen = named.exists() ? named : keeps_own || of_data.files.empty() ? own : of_data;
  if (const char* name = "generation_config.json"; own.files.contains(name))
    chosen.files[name] = own.files.at(name);
  if (is_running_text(data)) return chosen;
  for (const Tokenizer* any : {&own, &named, &of_data}) chosen.add_stop_ids(any->stop_ids());
  chosen.add_stop_ids(ends_of_turns(data, chosen));
  return chosen;
}

}  // namespace fusel::training
