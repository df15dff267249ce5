#include "tokenizer.h"

#include <fusel/io/detail/file.h>
#include <fusel/io/detail/hash.h>

#include "progress.h"

#include <set>
#include <unordered_map>

namespace distill {
namespace {

const std::string templates_folder = "additional_chat_templates/",
                  generation_file = "generation_config.json";

bool is_vocabulary_file(const std::string& name) {
  static const std::set<std::string> names{"tokenizer.json", "vocab.json",
                                           "vocab.txt",      "tekken.json",
                                           "spiece.model",   "sentencepiece.bpe.model"};
  return names.contains(name) || name.starts_with("tokenizer.model") || name.ends_with(".tiktoken");
}

/// One of a tokenizer's JSON files, or null if it has none of that name.
Json parse(const Tokenizer& tokenizer, const std::string& name) {
  const auto found = tokenizer.files.find(name);
  if (found == tokenizer.files.end()) return {};
  // The merges are most of a tokenizer.json, and give no token an id.
  const auto without_merges = [](int depth, Json::parse_event_t event, const Json& parsed) {
    return !(depth == 2 && event == Json::parse_event_t::key && parsed == "merges");
  };
  return at_place(fmt::format("{}: {}", tokenizer.origin, name), [&] {
    return name == "tokenizer.json" ? parse_object(found->second, without_merges)
                                    : parse_object(found->second);
  });
}

struct Token {
  std::string text;
  bool special;
};

/// It is empty if the vocabulary is in a format other than JSON.
std::map<Int, Token> vocabulary_of(const Tokenizer& tokenizer) {
  std::map<Int, Token> tokens;
  const auto add = [&](const Json& id, const Json& text, bool special) {
    if (id.is_number_integer() && text.is_string()) tokens[id] = {text, special};
  };
  const auto add_all = [&](const Json& list, bool special) {
    // A Unigram model has a list of [token, score], and the others an object of ids by token.
    for (Int i = 0; const auto& item : list.items()) {
      if (list.is_object()) add(item.value(), item.key(), special);
      if (item.value().is_array() && !item.value().empty()) add(i++, item.value()[0], special);
    }
  };
  if (const Json whole = parse(tokenizer, "tokenizer.json"); !whole.is_null()) {
    add_all(member(member(whole, "model"), "vocab"), false);
    for (const Json& token : member(whole, "added_tokens"))
      add(member(token, "id"), member(token, "content"), member(token, "special") == true);
  } else if (tokenizer.files.contains("vocab.json")) {
    add_all(parse(tokenizer, "vocab.json"), false);
    add_all(parse(tokenizer, "added_tokens.json"), true);
  }
  return tokens;
}

[[noreturn]] void refuse_mismatch(const std::string& cause) {
  fail("{}; the tokenizers differ, so pass --allow-tokenizer-mismatch only if that is meant",
       cause);
}

/// The config of the model that a tokenizer comes from, with its family's defaults if we know them.
std::pair<Json, std::string> config_and_class_of(const Tokenizer& source) {
  const Json given = parse(source, "config.json");
  try {
    const nn::ModelSpec spec = nn::read_spec(given.dump());
    return {spec.complete, spec.tokenizer_class};
  } catch (const Error&) {
    return {given, source.files.contains("tokenizer.json") ? "PreTrainedTokenizerFast" : ""};
  }
}

bool is_within(const Json& ids, Int vocab_size) {
  return std::ranges::all_of(
      ids, [=](const Json& id) { return id.is_number_integer() && id >= 0 && id < vocab_size; });
}

}  // namespace

bool is_tokenizer_file(const std::string& name) {
  static const std::set<std::string> others{
      "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt",
      "chat_template.jinja",   "chat_template.json",      generation_file};
  // Names also come from caches and checkpoints, and must not lead out of the folder.
  const bool is_template = name.starts_with(templates_folder);
  if (name.find('/', is_template ? templates_folder.size() : 0) != std::string::npos ||
      name.find('\0') != std::string::npos)
    return false;
  return is_template ? name.ends_with(".jinja") : others.contains(name) || is_vocabulary_file(name);
}

std::vector<std::string> files_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const std::string& prefix : {std::string(), templates_folder}) {
    std::error_code absent;
    for (const fs::path& path : fs::directory_iterator(folder / prefix, absent))
      names.push_back(prefix + path.filename().native());
  }
  std::ranges::sort(names);
  return names;
}

Tokenizer Tokenizer::read(const fs::path& folder) {
  Tokenizer tokenizer{folder};
  if (!fs::is_directory(folder)) return tokenizer;
  for (const std::string& name : files_in(folder)) {
    if (is_tokenizer_file(name) || name == "config.json")
      tokenizer.files[name] = MappedFile(folder / name).text();
  }
  return tokenizer;
}

Tokenizer Tokenizer::named(const Settings& s, Int vocab_size) {
  if (s.tokenizer.empty()) return {};
  Tokenizer tokenizer = read(s.tokenizer);
  if (!tokenizer.exists()) fail("{}: this is no folder with a tokenizer", s.tokenizer);
  for (const auto& [id, token] : vocabulary_of(tokenizer)) {
    if (id < vocab_size || token.special || s.allow_tokenizer_mismatch) continue;
    refuse_mismatch(fmt::format("{} gives {} the id {}, but the vocabulary has {} ids", s.tokenizer,
                                brief(token.text), id, vocab_size));
  }
  return tokenizer;
}

bool Tokenizer::exists() const {
  return std::ranges::any_of(files,
                             [](const auto& file) { return is_vocabulary_file(file.first); });
}

bool Tokenizer::has_chat_template() const {
  return files.contains("chat_template.jinja") || files.contains("chat_template.json") ||
         !member(parse(*this, "tokenizer_config.json"), "chat_template").is_null();
}

std::vector<Int> Tokenizer::stop_ids() const {
  Json ids = member(parse(*this, generation_file), "eos_token_id");
  if (ids.is_null()) ids = member(config_and_class_of(*this).first, "eos_token_id");
  std::vector<Int> found;
  for (const Json& id : ids)
    found.push_back(integer_in(id, origin + ": eos_token_id", -1, INT32_MAX));
  return found;
}

void require_same_ids(const Tokenizer& a, const Tokenizer& b, const Settings& settings) {
  if (settings.allow_tokenizer_mismatch || !a.exists() || !b.exists() || a.files == b.files) return;
  const std::map<Int, Token> first = vocabulary_of(a), second = vocabulary_of(b);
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

void require_same_ids(const data::Source& data, const Tokenizer& tokenizer,
                      const Settings& settings) {
  if (const auto* cache = std::get_if<data::TeacherCache>(&data))
    return require_same_ids({"the teacher of " + name_of(data), cache->teacher_files()}, tokenizer,
                            settings);
  const auto& tokens = std::get<data::TokenFile>(data);
  const std::optional<data::TokenizerMark>& mark = tokens.provenance().mark;
  if (settings.allow_tokenizer_mismatch || !mark) return;
  std::map<Int, Token> vocabulary = vocabulary_of(tokenizer);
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

Int shared_vocabulary(const Vocabulary& student, const Vocabulary& teacher, const Settings& s) {
  const Int fewer = std::min(student.size, teacher.size),
            size = s.objective.vocab_size.value_or(fewer);
  if (size > fewer) {
    fail("--vocab-size is {}, but the {} has a vocabulary of {}", size,
         fewer == student.size ? "student" : "teacher", fewer);
  }
  if (s.objective.vocab_size || student.size == teacher.size) return size;
  // A teacher may have more special tokens, but a student must keep all that its tokenizer gives.
  const std::map<Int, Token> own = vocabulary_of(student.tokenizer),
                             taught = vocabulary_of(teacher.tokenizer);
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

Files files_for_student(const nn::ModelSpec& student, const Tokenizer& own,
                        const Tokenizer& source) {
  Files files = source.files;
  std::erase_if(files, [](const auto& file) { return !is_tokenizer_file(file.first); });
  if (own.files.contains(generation_file)) files[generation_file] = own.files.at(generation_file);
  if (source.files.empty() || &source == &own) return files;

  const auto [config, usual_class] = config_and_class_of(source);
  const Json generation = parse(source, generation_file);
  Json added = Json::object();
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    const Json& id = member(member(config, key).is_null() ? generation : config, key);
    const Json& given = member(student.given, key);
    if (given.is_null()) {
      added[key] = is_within(id, student.vocab_size) ? id : Json();
    } else if (given != id && !id.is_null() && source.exists()) {
      say("warning: the student's {} is {}, but its tokenizer comes from {}, where it is {}\n", key,
          brief(given), source.origin, brief(id));
    }
  }
  // Without a class, `transformers` takes that of the student's family, which may add tokens.
  Json settings = parse(source, "tokenizer_config.json");
  const Json& named = member(config, "tokenizer_class");
  const bool other_family = member(config, "model_type") != student.given["model_type"];
  if (source.exists() && member(settings, "tokenizer_class").is_null() &&
      (named.is_string() || (other_family && !usual_class.empty()))) {
    added["tokenizer_class"] = settings["tokenizer_class"] =
        named.is_string() ? named : Json(usual_class);
    files["tokenizer_config.json"] = settings.dump(2) + '\n';
  }
  if (source.exists() && other_family && student.forces_tokenizer_class) {
    say("warning: transformers 5 gives this family a {} whatever the folder says, which may split "
        "text otherwise than {}; load the tokenizer from there\n",
        student.tokenizer_class, source.origin);
  }
  files["config.json"] = added.dump();
  return files;
}

void set_stop_ids(Files& files, const std::vector<Int>& ids) {
  Json settings = parse({"the student", files}, generation_file);
  const Json& had = member(settings, "eos_token_id");
  if (ids.empty() || std::ranges::equal(had, ids, {}, {}, [](Int id) { return Json(id); })) return;
  settings["eos_token_id"] = ids;
  files[generation_file] = settings.dump(2) + '\n';
}

}  // namespace distill
