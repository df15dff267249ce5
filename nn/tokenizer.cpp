#include <fusel/io/detail/file.h>
#include <fusel/nn/models/spec.h>
#include <fusel/nn/tokenizer.h>

#include <algorithm>
#include <set>

namespace fusel::nn {
namespace {

namespace fs = std::filesystem;

const std::string templates_folder = "additional_chat_templates/",
                  generation_file = "generation_config.json";

bool is_vocabulary_file(const std::string& name) {
  static const std::set<std::string> names{"tokenizer.json", "vocab.json",
                                           "vocab.txt",      "tekken.json",
                                           "spiece.model",   "sentencepiece.bpe.model"};
  return names.contains(name) || name.starts_with("tokenizer.model") || name.ends_with(".tiktoken");
}

}  // namespace

Json parse_file(const Tokenizer& tokenizer, const std::string& name) {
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

bool Tokenizer::exists() const {
  return std::ranges::any_of(files,
                             [](const auto& file) { return is_vocabulary_file(file.first); });
}

bool Tokenizer::has_chat_template() const {
  return files.contains("chat_template.jinja") || files.contains("chat_template.json") ||
         !member(parse_file(*this, "tokenizer_config.json"), "chat_template").is_null();
}

std::map<Int, Tokenizer::Token> Tokenizer::vocabulary() const {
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
  if (const Json whole = parse_file(*this, "tokenizer.json"); !whole.is_null()) {
    add_all(member(member(whole, "model"), "vocab"), false);
    for (const Json& token : member(whole, "added_tokens"))
      add(member(token, "id"), member(token, "content"), member(token, "special") == true);
  } else if (files.contains("vocab.json")) {
    add_all(parse_file(*this, "vocab.json"), false);
    add_all(parse_file(*this, "added_tokens.json"), true);
  }
  return tokens;
}

std::vector<Int> Tokenizer::stop_ids() const {
  Json ids = member(parse_file(*this, generation_file), "eos_token_id");
  if (const Json config = parse_file(*this, "config.json"); ids.is_null()) {
    try {  // The model's family may have a default.
      ids = member(read_spec(config.dump()).complete, "eos_token_id");
    } catch (const Error&) {
      ids = member(config, "eos_token_id");
    }
  }
  std::vector<Int> found;
  for (const Json& id : ids)
    found.push_back(integer_in(id, origin + ": eos_token_id", -1, INT32_MAX));
  return found;
}

void Tokenizer::add_stop_ids(const std::vector<Int>& ids) {
  std::vector<Int> all = stop_ids();
  const std::size_t before = all.size();
  for (const Int id : ids) {
    if (std::ranges::count(all, id) == 0) all.push_back(id);
  }
  if (all.size() == before) return;
  Json settings = parse_file(*this, generation_file);
  settings["eos_token_id"] = all;
  files[generation_file] = settings.dump(2) + '\n';
}

}  // namespace fusel::nn
