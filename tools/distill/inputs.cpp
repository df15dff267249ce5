#include "inputs.h"

namespace distill {
namespace {

/// A model of the Llama family, with the vocabulary of whatever teaches it.
nn::ModelSpec new_student(const Settings& s, Int vocab_size) {
  if (vocab_size == 0) fail("a new student with no teacher needs --vocab-size");
  const Int width = s.width > 0 ? s.width : 512,
            heads = s.heads > 0 ? s.heads : std::max<Int>(1, width / 64);
  if (width % (2 * heads) != 0)
    fail("--width {} must be a multiple of twice --heads {}", width, heads);
  // The special tokens are added when the model is saved.
  return nn::read_spec(Json{
      {"model_type", "llama"},
      {"vocab_size", vocab_size},
      {"num_hidden_layers", s.layers > 0 ? s.layers : 6},
      {"hidden_size", width},
      {"intermediate_size", (width * 8 / 3 + 63) / 64 * 64},
      {"num_attention_heads", heads},
      {"max_position_embeddings", std::max<Int>(s.seq_len, 2048)},
      {"tie_word_embeddings", true},
      {"bos_token_id", nullptr},
      {"eos_token_id",
       nullptr}}.dump());
}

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
  student = !s.student.empty() ? read_config(s.student)
                               : new_student(s, teacher ? teacher->vocab_size
                                                : cache ? cache->info().vocab_size
                                                        : s.objective.vocab_size.value_or(0));
  if (resumed == nullptr && !student.unportable.empty())
    fail("{}: transformers would refuse the result: {}", s.student, student.unportable);
  if (s.seq_len > student.max_positions)
    fail("--seq-len is {}, but the student has {} positions", s.seq_len, student.max_positions);

  choose_tokenizer(s, resumed);
  if (cache) {
    // With --vocab-size, the loss leaves out a wider teacher's other ids.
    const bool cut = s.objective.vocab_size && vocab_size(s) < cache->info().vocab_size;
    cache->require(cut ? cache->info().vocab_size : vocab_size(s), s.objective.temperature);
    if (s.overwrite && taught(s.out, *cache))
      fail("{}: this model is the teacher of {}; choose another --out", s.out, s.cache);
  }
  if (!held_out) return;
  held_out->require_below(vocab_size(s));
  if (held_out->size() < 2) fail("{}: at least 2 tokens are needed", s.eval_tokens);
}

void Inputs::choose_tokenizer(const Settings& s, const Checkpoint* resumed) {
  const Tokenizer own = Tokenizer::read(s.student);
  const Tokenizer theirs = cache ? Tokenizer{"the teacher of " + s.cache, cache->teacher_files()}
                                 : Tokenizer::read(s.teacher);
  const Tokenizer named = Tokenizer::named(s, student.vocab_size);
  const Tokenizer kept{"the run so far", resumed != nullptr ? resumed->files : Files{}};
  const Tokenizer& source = named.exists()                         ? named
                            : own.exists() || theirs.files.empty() ? own
                                                                   : theirs;
  if (resumed == nullptr || named.exists()) {
    require_same_ids(kept, named, s);
    require_same_ids(theirs, source, s);
    require_same_ids(own, named, s);
    if (tokens) require_same_ids(*tokens, theirs.exists() ? theirs : source, s);
    if (held_out) require_same_ids(*held_out, theirs.exists() ? theirs : source, s);
  }
  // A tokenizer that was named when the run began stays, even if its flag is now left out.
  student_files =
      kept.exists() && !named.exists() ? kept.files : files_for_student(student, own, source);
  source_files = source.files;
}

data::Batches Inputs::batches(const Settings& s) const {
  if (cache) return {*cache, s.batching(vocab_size(s))};
  if (!tokens) fail("train needs --cache or --tokens");
  return {*tokens, s.batching(vocab_size(s))};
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
  return {{"student config", student.given.dump()},
          {"--student", hash_of_model(s.student)},
          {"--teacher", hash_of_model(s.teacher)},
          {"--tokens or --cache", data},
          {"--dtype", to_string(s.dtype)},
          {"--seed", s.seed},
          {"--steps", s.steps},
          {"--batch", s.batch},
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
}

void require_room_to_train(const Inputs& inputs, Int time, const Settings& s) {
  const double element = size_of(s.dtype), parameters = inputs.student.parameter_count();
  // Each weight has two moments in f32, and an f32 value that is the master of a 16-bit one.
  const double state = parameters * (s.dtype == DType::f32 ? 12 : 12 + element) +
                       (inputs.teacher ? inputs.teacher->parameter_count() * element : 0);
  require_memory(s.device, state + parameters * element,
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
