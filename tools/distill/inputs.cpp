#include "inputs.h"

#include <fusel/io/detail/hash.h>

#include <numeric>

namespace distill {
namespace {

/// Whether a folder holds the model that a cache names, by either kind of hash.
bool taught(const fs::path& folder, const data::TeacherCache& cache) {
  if (!fs::exists(folder / "config.json") || !fs::exists(folder / "model.safetensors"))
    return false;
  const std::string& source = cache.info().source;
  return source.starts_with("teacher xxh3:")
             ? source.starts_with("teacher xxh3:" + model_hash(folder))
             : source.starts_with("teacher " + sampled_hash(folder));
}

data::Source open_source(const std::string& cache, const std::string& tokens, const Settings& s) {
  if (!cache.empty()) return data::TeacherCache(cache);
  return data::TokenFile(tokens, s.token_bits);
}

std::string hash_of_model(const std::string& path) {
  if (path.empty()) return "";
  return fs::is_directory(path) ? model_hash(path) : hash_of(read_object(path).dump());
}

/// The positions that the config among a teacher's files gives it, or 0.
Int positions_in(const Files& files) {
  if (!files.contains("config.json")) return 0;
  const Json config = Json::parse(files.at("config.json"), nullptr, false);
  for (const char* key : {"max_position_embeddings", "n_positions"}) {
    if (member(config, key).is_number_integer())
      return std::min<Int>(config[key].get<Int>(), 1 << 24);
  }
  return 0;
}

void require_same_hashes(const Json& begun, const Json& now) {
  for (const auto& item : now.items()) {
    const Json& stored = member(begun, item.key().c_str());
    if (item.value() == "" && stored != "")
      fail("it does not say where its {} is; pass that flag", item.key());
    if (stored == "" && item.value() != "") fail("it began without {}", item.key());
    if (!stored.is_null() && stored != item.value()) fail("it began with another {}", item.key());
  }
}

}  // namespace

std::string checksum_of(const data::Source& source) {
  const auto* tokens = std::get_if<data::TokenFile>(&source);
  return tokens != nullptr ? fmt::format("{} in {}", tokens->size(), tokens->checksum())
                           : std::get<data::TeacherCache>(source).checksum();
}

Inputs::Inputs(Settings& s, const Checkpoint* resumed) : source(open_source(s.cache, s.tokens, s)) {
  if (!s.eval_cache.empty() || !s.eval_tokens.empty())
    held_out = open_source(s.eval_cache, s.eval_tokens, s);
  if (!s.teacher.empty()) teacher = read_config(s.teacher);
  hashes = {{"--teacher", hash_of_model(s.teacher)}, {"--tokens or --cache", checksum_of(source)}};
  // A checkpoint has all of the student, so its source may be gone.
  if (resumed == nullptr || s.flags.is_given(s.student))
    hashes["--student"] = hash_of_model(s.student);
  const Tokenizer teachers = Tokenizer::read(s.teacher), of_data = tokenizer_of(source, teachers);
  require_same_ids(source, teachers, s);
  if (resumed != nullptr) {
    at_place(fs::path(s.out) / checkpoint_name,
             [&] { require_same_hashes(resumed->recipe.hashes, hashes); });
    hashes["--student"] = member(resumed->recipe.hashes, "--student");
    student = nn::read_spec(resumed->recipe.config);
  } else {
    choose_student(s, of_data);
  }
  if (s.hidden_weight > 0 && teacher) {
    std::vector<Int> own(student.layers.size());
    std::iota(own.begin(), own.end(), 0);
    const bool is_cut = start && start->is_pretrained && !start->kept.empty();
    s.flags.choose(s.teacher_layers, layers_as_deep(is_cut ? start->kept : own,
                                                    is_cut ? start->source_layers : std::ssize(own),
                                                    std::ssize(teacher->layers)));
  }
  choose_tokenizer(s, of_data, resumed);

  if (cache() != nullptr) s.flags.choose(s.objective.temperature, cache()->info().temperature);
  for (const data::Source* any : {&source, held_out ? &*held_out : nullptr}) {
    // The loss leaves out a wider teacher's other ids.
    if (const auto* stored = std::get_if<data::TeacherCache>(any))
      stored->require(std::max(student.vocab_size, stored->info().vocab_size),
                      s.objective.temperature);
  }
  if (cache() != nullptr && s.overwrite && taught(s.out, *cache()))
    fail("{}: this model is the teacher of {}; choose another --out", s.out, s.cache);
}

void Inputs::choose_student(Settings& s, const Tokenizer& of_data) {
  StudentStart& made = start.emplace(s, positions_in(of_data.files));
  const Int taught = teacher              ? teacher->vocab_size
                     : cache() != nullptr ? cache()->info().vocab_size
                                          : 0;
  if (s.student.empty()) {
    const auto tokens = of_data.vocabulary();
    const Int size =
        taught > 0
            ? taught
            : s.objective.vocab_size.value_or(tokens.empty() ? 0 : tokens.rbegin()->first + 1);
    if (size == 0) fail("a new student with no teacher needs --vocab-size");
    made.spec = with_vocabulary(made.spec, size);
  }
  const Int size = shared_vocabulary({made.spec.vocab_size, Tokenizer::read(s.student)},
                                     {taught > 0 ? taught : made.spec.vocab_size, of_data}, s);
  student = made.spec = with_vocabulary(made.spec, size);
  if (!student.unportable.empty())
    fail("{}: transformers would refuse the result: {}", s.student, student.unportable);
  s.flags.choose(s.objective.vocab_size, size);
  s.flags.choose(s.keep_layers, made.kept);
  s.flags.choose(s.layers, std::ssize(student.layers));
  s.flags.choose(s.width, student.hidden_size);
  s.flags.choose(s.heads, student.layers[0].attention.num_heads);
  s.flags.choose(s.lr, made.learning_rate());
}

void Inputs::choose_tokenizer(const Settings& s, const Tokenizer& of_data,
                              const Checkpoint* resumed) {
  const Tokenizer named = named_tokenizer(s, student.vocab_size);
  // A run keeps the tokenizer that it began with, even if --tokenizer is now left out.
  const Tokenizer own =
      resumed != nullptr ? Tokenizer{"the run so far", resumed->files} : Tokenizer::read(s.student);
  tokenizer = tokenizer_for_student(source, of_data, own,
                                    resumed != nullptr && !named.exists() ? own : named);
  for (const Tokenizer* other : {&of_data, &own}) require_same_ids(*other, tokenizer, s);
  require_same_ids(source, tokenizer, s);
  if (held_out) require_same_ids(*held_out, tokenizer, s);
}

}  // namespace distill
