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
  const Tokenizer teachers = cache() != nullptr
                                 ? Tokenizer{"the teacher of " + s.cache, cache()->teacher_files()}
                                 : Tokenizer::read(s.teacher);
  if (resumed != nullptr) {
    at_place(fs::path(s.out) / checkpoint_name,
             [&] { require_same_hashes(resumed->recipe.hashes, hashes); });
    hashes["--student"] = member(resumed->recipe.hashes, "--student");
    student = nn::read_spec(resumed->recipe.config);
  } else {
    choose_student(s, teachers);
  }
  if (s.hidden_weight > 0 && teacher) {
    std::vector<Int> own(student.layers.size());
    std::iota(own.begin(), own.end(), 0);
    const bool is_cut = start && start->is_pretrained && !start->kept.empty();
    s.flags.choose(s.teacher_layers, layers_as_deep(is_cut ? start->kept : own,
                                                    is_cut ? start->source_layers : std::ssize(own),
                                                    std::ssize(teacher->layers)));
  }
  choose_tokenizer(s, teachers, resumed);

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

void Inputs::choose_student(Settings& s, const Tokenizer& teachers) {
  StudentStart& made =
      start.emplace(s, teacher ? teacher->max_positions : positions_in(teachers.files));
  const Int taught = teacher              ? teacher->vocab_size
                     : cache() != nullptr ? cache()->info().vocab_size
                                          : 0;
  if (s.student.empty()) {
    const Int size = taught > 0 ? taught : s.objective.vocab_size.value_or(0);
    if (size == 0) fail("a new student with no teacher needs --vocab-size");
    made.spec = with_vocabulary(made.spec, size);
  }
  const Int size = shared_vocabulary({made.spec.vocab_size, Tokenizer::read(s.student)},
                                     {taught > 0 ? taught : made.spec.vocab_size, teachers}, s);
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

void Inputs::choose_tokenizer(const Settings& s, const Tokenizer& teachers,
                              const Checkpoint* resumed) {
  const auto* tokens = std::get_if<data::TokenFile>(&source);
  const bool has_source = resumed == nullptr || s.flags.is_given(s.student);
  const Tokenizer own = has_source ? Tokenizer::read(s.student) : Tokenizer{};
  const Tokenizer named = Tokenizer::named(s, student.vocab_size);
  const Tokenizer kept{"the run so far", resumed != nullptr ? resumed->files : Files{}};
  // A student that starts from a base model learns the teacher's way to chat from documents.
  const bool documents = tokens != nullptr ? tokens->documents() > 0 : cache()->info().documents;
  const bool own_serves =
      own.exists() && !(documents && teachers.has_chat_template() && !own.has_chat_template());
  const Tokenizer& chosen = named.exists()                         ? named
                            : own_serves || teachers.files.empty() ? own
                                                                   : teachers;
  for (const Tokenizer* other : {&kept, &teachers, &own}) require_same_ids(*other, chosen, s);
  const Tokenizer& reference = teachers.exists() ? teachers : chosen.exists() ? chosen : kept;
  require_same_ids(source, reference, s);
  if (held_out) require_same_ids(*held_out, reference, s);
  // A tokenizer that was named when the run began stays, even if its flag is now left out.
  student_files =
      kept.exists() && !named.exists() ? kept.files : files_for_student(student, own, chosen);
  source_files = chosen.files;
  if (!documents) return;
  // It must stop at the token that ends the teacher's turns, too.
  for (const Tokenizer* any : {&kept, &own, &chosen, &teachers}) {
    for (const Int id : any->stop_ids()) {
      if (id >= 0 && id < student.vocab_size && std::ranges::count(stop_ids, id) == 0)
        stop_ids.push_back(id);
    }
  }
  set_stop_ids(student_files, stop_ids);
}

}  // namespace distill
