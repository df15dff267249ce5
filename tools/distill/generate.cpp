#include <fusel/io/detail/file.h>

#include "progress.h"
#include "tokenizer.h"

namespace distill {
namespace {

std::string line_of(const Json& prompt, const Json& completion) {
  return nlohmann::ordered_json{{"prompt", prompt}, {"completion", completion}}.dump() + '\n';
}

bool is_our_line(std::string_view line) {
  const Json record = Json::parse(line, nullptr, false);
  const auto has_ids = [&](const char* key) {
    return member(record, key).is_array() && std::ranges::all_of(record[key], &Json::is_number);
  };
  return has_ids("prompt") && has_ids("completion") &&
         line == line_of(record["prompt"], record["completion"]);
}

/// The file that --out names, which may only replace an earlier result. A link stays a link.
fs::path checked_output(const fs::path& path) {
  if (std::error_code absent; !fs::exists(path, absent)) return path;
  if (!fs::is_regular_file(path)) fail("{}: --out must be a file", path.native());
  const MappedFile old(path);
  for (std::string_view rest = old.text(); !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n') + 1);
    if (!is_our_line(line))
      fail("{}: --out would overwrite a file that this command did not write", path.native());
    rest.remove_prefix(line.size());
  }
  return fs::canonical(path);
}

std::vector<Int> prompt_of(const data::TokenFile& file, Int number, const nn::ModelSpec& spec) {
  data::Document document = file.document(number, spec.vocab_size);
  document.tokens.resize(document.last_turn());
  if (std::ssize(document.tokens) > spec.max_positions) {
    fail("{}: the prompt of document {} has {} tokens, but the model has {} positions", file.name(),
         number + 1, document.tokens.size(), spec.max_positions);
  }
  return document.tokens;
}

}  // namespace

void warn_of_missing_prompts(Int count) {
  if (count == 0) return;
  say("warning: {} documents are continued from their first token alone, as all the rest counts; "
      "a text has no prompt, and --count-all hides a conversation's\n",
      count);
}

void generate(const Settings& s) {
  const data::TokenFile file(s.tokens);
  const Int total = file.documents();
  if (total == 0)
    fail("{}: this is one stream, which has no prompts; make documents with fusel-prepare --data",
         s.tokens);
  const nn::ModelSpec spec = read_config(s.student);
  const Tokenizer tokenizer = Tokenizer::read(s.student);
  require_same_ids(file, tokenizer, s);
  Int missing = 0;
  for (Int number = 0; number < total; ++number)
    missing += prompt_of(file, number, spec).size() == 1 ? 1 : 0;
  nn::GenerateOptions options = s.generation;
  options.stop_ids = tokenizer.stop_ids();
  options.seed = s.seed;
  options.vocab_size = s.objective.vocab_size;
  OutputFile out(checked_output(s.out));
  const auto model = nn::Decoder::load(s.student, s.dtype, s.device);
  announce_device(s);
  warn_of_missing_prompts(missing);

  Progress progress(0, total);
  Int tokens = 0, stopped = 0;
  for (Int first = 0; first < total; first += s.batch) {
    std::vector<std::vector<Int>> prompts(std::min(s.batch, total - first)), completions;
    for (Int number = first; auto& prompt : prompts) prompt = prompt_of(file, number++, spec);
    options.first_prompt = first;
    with_memory_advice([&] { completions = model->generate(prompts, options); },
                       "a smaller --batch or --max-new-tokens takes less");
    for (std::size_t i = 0; i < prompts.size(); ++i) {
      out.append(line_of(prompts[i], completions[i]));
      tokens += std::ssize(completions[i]);
      stopped += std::ranges::count(options.stop_ids, completions[i].back()) > 0 ? 1 : 0;
    }
    const Int done = first + std::ssize(prompts);
    progress.show(done, fmt::format("{}/{} documents, {:.0f} tokens a second", done, total,
                                    static_cast<double>(tokens) / progress.seconds()));
  }
  out.commit();
  progress.end_line();
  fmt::print("{}: {} completions, {} tokens; {} ended with a stop token\n", s.out, total, tokens,
             stopped);
}

}  // namespace distill
