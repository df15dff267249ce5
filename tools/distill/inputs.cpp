#include "inputs.h"

#include "student.h"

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

}  // namespace

Inputs::Inputs(const Settings& s, const Checkpoint* resumed) {
  if (!s.cache.empty()) cache.emplace(s.cache);
  if (!s.tokens.empty()) tokens.emplace(s.tokens, s.token_bits);
  if (!s.eval_tokens.empty()) held_out.emplace(s.eval_tokens, s.token_bits);
  if (!s.teacher.empty()) teacher = read_config(s.teacher);
  student = student_spec(s, teacher ? teacher->vocab_size
                            : cache ? cache->info().vocab_size
                                    : s.objective.vocab_size.value_or(0));
  if (resumed == nullptr && !student.unportable.empty())
    fail("{}: transformers would refuse the result: {}", s.student, student.unportable);
  require_positions(student, "student", s.seq_len, s);

  choose_tokenizer(s, resumed);
  if (cache) {
    // With --vocab-size, the loss leaves out a wider teacher's other ids.
    const bool cut = s.objective.vocab_size && vocab_size(s) < cache->info().vocab_size;
    cache->require(cut ? cache->info().vocab_size : vocab_size(s), s.objective.temperature);
    if (s.overwrite && taught(s.out, *cache))
      fail("{}: this model is the teacher of {}; choose another --out", s.out, s.cache);
  }
  if (!held_out) return;
  held_out_rows.emplace(*held_out, s.batching(vocab_size(s), s.eval_max_tokens));
}

void Inputs::choose_tokenizer(const Settings& s, const Checkpoint* resumed) {
  const Tokenizer own = Tokenizer::read(s.student);
  const Tokenizer theirs = cache ? Tokenizer{"the teacher of " + s.cache, cache->teacher_files()}
                                 : Tokenizer::read(s.teacher);
  const Tokenizer named = Tokenizer::named(s, student.vocab_size);
  const Tokenizer kept{"the run so far", resumed != nullptr ? resumed->files : Files{}};
  // A student that starts from a base model learns the teacher's way to chat from documents.
  const bool documents = cache ? cache->info().documents : tokens && tokens->documents() > 0;
  const bool own_serves =
      own.exists() && !(documents && theirs.has_chat_template() && !own.has_chat_template());
  const Tokenizer& source = named.exists()                       ? named
                            : own_serves || theirs.files.empty() ? own
                                                                 : theirs;
  if (resumed == nullptr || named.exists()) {
    require_same_ids(kept, named, s);
    require_same_ids(theirs, source, s);
    require_same_ids(own, source, s);
    if (tokens) require_same_ids(*tokens, theirs.exists() ? theirs : source, s);
    if (held_out) require_same_ids(*held_out, theirs.exists() ? theirs : source, s);
  }
  // A tokenizer that was named when the run began stays, even if its flag is now left out.
  student_files =
      kept.exists() && !named.exists() ? kept.files : files_for_student(student, own, source);
  source_files = source.files;
  if (!documents) return;
  // It must stop at the token that ends the teacher's turns, too.
  for (const Tokenizer* any : {&kept, &own, &source, &theirs}) {
    for (const Int id : any->stop_ids()) {
      if (id >= 0 && id < student.vocab_size && std::ranges::count(stop_ids, id) == 0)
        stop_ids.push_back(id);
    }
  }
  set_stop_ids(student_files, stop_ids);
}

Json Inputs::recipe(const Settings& s, int version) const {
  const auto hash_of_model = [&](const std::string& path) {
    return !fs::is_directory(path) ? "" : version == 1 ? sampled_hash(path) : model_hash(path);
  };
  const std::string data =
      version == 1 ? sampled_hash(cache ? s.cache : s.tokens, cache ? std::nullopt : s.token_bits)
      : cache      ? cache->checksum()
      : tokens     ? fmt::format("{} in {}", tokens->size(), tokens->checksum())
                   : "";
  const LossOptions& o = s.objective;
  Json recipe{{"student config", student.given.dump()},
              {"--student", hash_of_model(s.student)},
              {"--teacher", hash_of_model(s.teacher)},
              {"--tokens or --cache", data},
              {"--dtype", to_string(s.dtype)},
              {"--seed", s.seed},
              {"--steps", s.steps},
              {"--batch", s.batch * s.ranks.size()},
              {"--accumulate", s.accumulate},
              {"--seq-len", s.seq_len},
              {"--lr", s.lr},
              {"--warmup", s.warmup},
              {"--weight-decay", s.weight_decay},
              {"--clip", s.clip},
              {"--divergence", to_string(o.divergence)},
              {"--beta", o.beta},
              {"--temperature", o.temperature},
              {"--soft-weight", o.soft_weight},
              {"--hard-weight", o.hard_weight},
              {"--tail", to_string(s.tail)},
              {"--label-smoothing", o.label_smoothing},
              {"--z-loss", o.z_loss},
              {"--vocab-size", o.vocab_size.value_or(0)}};
  // These are left out unless they are used, as an older run has none of them.
  if (const std::vector<Int> layers = kept_layers(s); !layers.empty())
    recipe["--keep-layers"] = layers;
  if (!s.freeze.empty()) recipe["--freeze"] = s.freeze;
  if (s.hidden_weight > 0) recipe["--hidden-weight"] = s.hidden_weight;
  if (s.on_policy > 0) {
    recipe.update({{"--on-policy", s.on_policy},
                   {"--max-new-tokens", s.generation.max_new_tokens},
                   {"--sample-temperature", s.generation.temperature},
                   {"--top-p", s.generation.top_p}});
  }
  return recipe;
}

void require_room_to_train(const Inputs& inputs, Int time, const Settings& s) {
  if (inputs.teacher) require_positions(*inputs.teacher, "teacher", time, s);
  const double element = size_of(s.dtype), parameters = inputs.student.parameter_count();
  // Each weight has two moments in f32, and an f32 master if it has 16 bits. The ranks share those,
  // and the mean gradient. A frozen one has none, and how many there are is not known yet.
  const double shared = (s.dtype == DType::f32 ? 8 : 12) + (s.ranks.size() > 1 ? 4 : 0);
  const double state = parameters * (element + (s.freeze.empty() ? shared / s.ranks.size() : 0)) +
                       (inputs.teacher ? inputs.teacher->parameter_count() * element : 0);
  require_memory(s.device, state + (s.freeze.empty() ? parameters * element : 0),
                 fmt::format("training a student of {:.3g} parameters", parameters));
  const auto rows = static_cast<double>(s.batch * time);
  const double logits =
      s.objective.method == Method::dense ? 8.0 * static_cast<double>(inputs.vocab_size(s)) : 0;
  const double tokens_and_labels = 16.0 * static_cast<double>(s.accumulate);
  const double activations = inputs.student.activations_per_token() /
                             static_cast<double>(s.recompute ? inputs.student.layers.size() : 1);
  require_memory(s.device, state + rows * (activations * element + logits + tokens_and_labels),
                 fmt::format("a step of --batch {} × {} tokens with --accumulate {}{}", s.batch,
                             time, s.accumulate, s.recompute ? "" : " and no --recompute"));
}

}  // namespace distill
