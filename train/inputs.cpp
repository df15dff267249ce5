#include <fusel/train/detail/upgrade.h>

namespace fusel::training {
namespace {

/// Whether a folder holds the model that a cache names, by either kind of hash.
bool taught(const fs::path& folder, const data::TeacherCache& cache) {
  if (!fs::exists(folder / "config.json") || !fs::exists(folder / "model.safetensors"))
    return false;
  const std::string& source = cache.info().source;
  return source.starts_with("teacher xxh3:")
             ? source.starts_with("teacher xxh3:" + model_hash(folder))
             : source.starts_with("teacher " + version_1_hash(folder));
}

data::Source open_source(const std::string& cache, const std::string& tokens,
                         std::optional<int> token_bits) {
  if (!cache.empty()) return data::TeacherCache(cache);
  return data::TokenFile(tokens, token_bits);
}

/// The positions that the config among a teacher's files gives it, or else a default row's.
Int positions_in(const Files& files) {
  if (!files.contains("config.json")) return data::longest_default_row;
  const Json outer = Json::parse(files.at("config.json"), nullptr, false),
             &config = outer.contains("text_config") ? outer["text_config"] : outer;
  for (const char* key : {"max_position_embeddings", "n_positions"}) {
    if (member(config, key).is_number_integer())
      return std::min<Int>(config[key].get<Int>(), 1 << 24);
  }
  return data::longest_default_row;
}

/// A model of the Llama family, with more ids than whatever teaches it. The rest are cut later.
nn::ModelSpec new_llama(const StudentOptions& o, Int positions) {
  const Int width = o.shape.width.value_or(512),
            heads = o.shape.heads.value_or(std::max<Int>(1, width / 64));
  if (heads < 1 || width % (2 * heads) != 0)
    fail("--width {} must be a multiple of twice --heads {}", width, heads);
  // The special tokens are added when the model is saved.
  const Json config{{"model_type", "llama"},
                    {"vocab_size", 1 << 24},
                    {"num_hidden_layers", o.shape.layers.value_or(6)},
                    {"hidden_size", width},
                    {"intermediate_size", o.shape.ffn.value_or((width * 8 / 3 + 63) / 64 * 64)},
                    {"num_attention_heads", heads},
                    {"max_position_embeddings", positions},
                    {"tie_word_embeddings", true},
                    {"bos_token_id", nullptr},
                    {"eos_token_id", nullptr}};
  return nn::read_spec(config.dump());
}

}  // namespace

Inputs::Inputs(InputOptions options, const Checkpoint* resumed)
    : source(open_source(options.cache, options.tokens, options.token_bits)),
      options_(std::move(options)),
      resumed_(resumed) {
  const InputOptions& o = options_;
  if (!o.eval_cache.empty() || !o.eval_tokens.empty())
    held_out = open_source(o.eval_cache, o.eval_tokens, o.token_bits);
  if (!o.teacher.empty())
    teacher_ = std::make_shared<nn::ModelSpec>(read_config(o.teacher, o.fp8_teacher));
  hashes = {{"--teacher", model_hash(o.teacher)}, {"--tokens or --cache", checksum_of(source)}};
  // A checkpoint has all of the student, so its source may be gone.
  if (resumed == nullptr || !o.student.source.empty())
    hashes["--student"] = model_hash(o.student.source);
  const Tokenizer of_teacher = Tokenizer::read(o.teacher),
                  of_data = tokenizer_of(source, of_teacher);
  if (!o.allow_tokenizer_mismatch) require_same_ids(source, of_teacher);
  if (resumed != nullptr) {
    at_place("the checkpoint", [&] { resumed->require_same(hashes); });
    student_ = std::make_shared<nn::ModelSpec>(nn::read_spec(resumed->config));
  } else {
    choose_student(of_data);
  }

  const Tokenizer named =
      named_tokenizer(o.student.tokenizer, vocab_size(), o.allow_tokenizer_mismatch);
  // A run keeps the tokenizer that it began with, even if --tokenizer is now left out.
  const Tokenizer own = resumed != nullptr ? Tokenizer{"the run so far", resumed->files}
                                           : Tokenizer::read(o.student.source);
  tokenizer_ = tokenizer_for_student(source, of_data, own,
                                     resumed != nullptr && !named.exists() ? own : named);
  if (o.allow_tokenizer_mismatch) return;
  for (const Tokenizer* other : {&of_data, &own}) require_same_ids(*other, tokenizer_);
  require_same_ids(source, tokenizer_);
  if (held_out) require_same_ids(*held_out, tokenizer_);
}

void Inputs::choose_student(const Tokenizer& of_data) {
  StudentOptions& o = options_.student;
  const auto* cache = std::get_if<data::TeacherCache>(&source);
  Int taught = teacher_ ? teacher_->vocab_size : cache != nullptr ? cache->info().vocab_size : 0;
  nn::ModelSpec spec;
  if (o.source.empty()) {
    const auto tokens = of_data.vocabulary();
    if (taught == 0)
      taught = o.vocab_size.value_or(tokens.empty() ? 0 : tokens.rbegin()->first + 1);
    if (taught == 0) fail("a new student with no teacher needs --vocab-size");
    const Int positions = std::max(options_.seq_len.value_or(0), positions_in(of_data.files));
    spec = with_vocabulary(new_llama(o, positions), taught);
  } else {
    whole_ = std::make_shared<nn::ModelSpec>(read_config(o.source));
    spec = at_place(o.source, [&] { return cut_down(*whole_); });
  }
  spec = with_vocabulary(
      spec, shared_vocabulary({spec.vocab_size, Tokenizer::read(o.source)},
                              {taught > 0 ? taught : spec.vocab_size, of_data}, o.vocab_size));
  if (!spec.unportable.empty())
    fail("{}: transformers would refuse the result: {}", o.source, spec.unportable);
  o.vocab_size = spec.vocab_size;
  o.shape.layers = std::ssize(spec.layers);
  o.shape.width = spec.hidden_size;
  o.shape.heads = spec.layers[0].attention.num_heads;
  o.shape.ffn = spec.layers[0].mlp.intermediate_size;
  student_ = std::make_shared<nn::ModelSpec>(std::move(spec));
}

nn::ModelSpec Inputs::cut_down(const nn::ModelSpec& whole) {
  StudentOptions& o = options_.student;
  whole.require_trainable();
  for (const Int layer : o.keep_layers) {
    if (layer < 0 || layer >= std::ssize(whole.layers))
      fail("--keep-layers has {}, but the model has layers 0 to {}", layer,
           whole.layers.size() - 1);
  }
  if (!o.keep_layers.empty()) {
    if (o.shape != nn::PrunedSize{}) fail("--keep-layers excludes the sizes of pruning");
    return at_place("--keep-layers", [&] {
      return nn::read_spec(nn::config_with_layers(whole, o.keep_layers).dump());
    });
  }
  if (o.shape == nn::PrunedSize{}) return whole;
  nn::ModelSpec spec = nn::pruned_spec(whole, o.shape);
  if (is_pretrained() && spec.layer_weights() < whole.layer_weights()) pruning_ = o.shape;
  return spec;
}

bool Inputs::is_pretrained() const {
  return resumed_ == nullptr && fs::is_directory(student().source);
}

std::unique_ptr<nn::Decoder> Inputs::make_student(DType dtype, Device device) {
  StudentOptions& o = options_.student;
  StateDict weights = resumed_ != nullptr ? resumed_->model : StateDict{};
  if (pruning_) {
    const PrunedModel pruned =
        prune_on(source, {.model = o.source, .dtype = dtype, .device = device}, *pruning_);
    say("{}", pruned.summary);
    weights = pruned.model->state_dict();
    o.keep_layers = pruned.kept.layers;
    student_ = std::make_shared<nn::ModelSpec>(
        with_vocabulary(nn::read_spec(pruned.model->config_json()), vocab_size()));
  } else if (is_pretrained()) {
    weights = nn::load_weights(o.source);
    if (!o.keep_layers.empty())
      weights = nn::weights_of_layers(weights, student_->names.layers, o.keep_layers);
  }
  if (is_pretrained()) cut_vocabulary(weights, *whole_, vocab_size());
  const std::string config = student_->given.dump();
  auto made = resumed_ == nullptr && !is_pretrained()
                  ? std::make_unique<nn::Decoder>(config, dtype, device)
                  : at_place(resumed_ != nullptr ? "the checkpoint" : o.source, [&] {
                      return nn::Decoder::from_state_dict(config, weights, dtype, device);
                    });
  made->set_tokenizer(tokenizer_);
  return made;
}

std::unique_ptr<nn::Decoder> Inputs::load_teacher(DType dtype, Device device) const {
  return teacher_
             ? training::load_teacher({options_.teacher, {}, dtype, device, options_.fp8_teacher})
             : nullptr;
}

Int Inputs::vocab_size() const { return student_->vocab_size; }

Int Inputs::max_positions() const {
  return std::min(student_->max_positions, teacher_ ? teacher_->max_positions : INT64_MAX);
}

void Inputs::require_positions(Int time, Int seq_len) const {
  training::require_positions(*student_, "student", time, seq_len);
  if (teacher_) training::require_positions(*teacher_, "teacher", time, seq_len);
}

double Inputs::learning_rate(const DataLoader& loader) const {
  // The rule was measured on widths of several hundred, and would overshoot on a toy.
  const auto width = static_cast<double>(std::max<Int>(student_->hidden_size, 256));
  if (!is_pretrained()) return 0.35 / width;
  const double kept =
      pruned_share(student().source) * student_->layer_weights() / whole_->layer_weights();
  // The noise of small steps would undo a good start, so as usual for Adam the rate goes by their
  // root.
  const double trust = std::sqrt(std::min(1.0, loader.step_tokens() / 8192));
  return (0.035 + trust * std::clamp(2.4 * (1 - kept), 0.0, 0.665)) / width;
}

std::vector<Int> Inputs::teacher_layers() const {
  if (!teacher_) return {};
  const bool is_cut = is_pretrained() && !student().keep_layers.empty();
  std::vector<Int> layers(student_->layers.size());
  const Int depth = is_cut ? std::ssize(whole_->layers) : std::ssize(layers);
  for (Int i = 0; i < std::ssize(layers); ++i) {
    Int end = (is_cut ? student().keep_layers[i] : i) + 1;
    // A refitted layer also stands for the dropped ones after it.
    if (is_cut && pruning_) end = i + 1 < std::ssize(layers) ? student().keep_layers[i + 1] : depth;
    layers[i] = (end * std::ssize(teacher_->layers) + depth - 1) / depth - 1;
  }
  return layers;
}

void Inputs::require_cache_fits(double temperature, const std::string& out) const {
  for (const data::Source* any : {&source, held_out ? &*held_out : nullptr}) {
    const auto* cache = std::get_if<data::TeacherCache>(any);
    if (cache == nullptr) continue;
    // The loss leaves out a wider teacher's other ids.
    cache->require(std::max(vocab_size(), cache->info().vocab_size), temperature);
    if (resumed_ == nullptr && taught(out, *cache))
      fail("{}: this model is the teacher of {}; choose another --out", out, name_of(*any));
  }
}

std::string Inputs::describe() const {
  const std::string origin =
      resumed_ != nullptr ? fmt::format("resuming after step {}", resumed_->step)
      : is_pretrained()
          ? fmt::format("from {} of {} layers", student().source, whole_->layers.size())
          : "new";
  return fmt::format("student: {} layers of width {}, {} ids, {:.4g}M parameters, {}\n",
                     student_->layers.size(), student_->hidden_size, vocab_size(),
                     student_->parameter_count() / 1e6, origin);
}

}  // namespace fusel::training
