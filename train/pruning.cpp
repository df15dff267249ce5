#include <fusel/train/detail/model_folder.h>

#include <fmt/ranges.h>

#include <random>

namespace fusel::training {
namespace {

const std::string record_name = "pruning.json", record_format = "fusel-pruning";

/// Deals out the documents of a source, or the windows of a stream, in a random order.
class Sampler {
 public:
  Sampler(const data::Source& source, const nn::ModelSpec& model)
      : source_(source), longest_(std::min<Int>(model.max_positions, 4096)) {
    std::visit([&](const auto& any) { any.require_below(model.vocab_size); }, source);
    if (data::documents_in(source) == 0)
      windows_.emplace(
          source, data::BatchOptions{.seq_len = std::min(longest_, data::default_seq_len(source))});
    count_ = windows_ ? windows_->rows() : data::documents_in(source);
  }

  /// Documents with about this many tokens in all, as far as they last, and at most one in `every`.
  std::vector<data::Document> take(Int tokens, Int every = 1) {
    std::vector<data::Document> taken;
    while (tokens > 0 && std::ssize(dealt_) < count_ && every * std::ssize(taken) < count_) {
      const auto number = static_cast<Int>(random_() % count_);
      if (!dealt_.insert(number).second) continue;
      data::Document next =
          windows_ ? data::Document{windows_->in_order(number, 1).tokens.to_vector<Int>()}
                   : data::document_in(source_, number);
      next.tokens.resize(std::min<Int>(std::ssize(next.tokens), longest_));
      next.counted.resize(next.tokens.size());
      if (next.tokens.size() < 2) continue;
      if (std::ranges::count(next.counted, true) == 0)  // It is a bare prompt, or a window.
        std::fill(next.counted.begin() + 1, next.counted.end(), true);
      tokens -= std::ssize(next.tokens);
      taken.push_back(std::move(next));
    }
    return taken;
  }

 private:
  const data::Source& source_;
  Int longest_, count_;
  std::optional<data::Batches> windows_;
  std::mt19937_64 random_{0};
  std::set<Int> dealt_;
};

std::string describe(const nn::ModelSpec& whole, const PrunedModel& pruned, Int tokens) {
  const nn::ModelSpec spec = nn::read_spec(pruned.model->config_json());
  const nn::LayerSpec &from = whole.layers[0], &to = spec.layers[0];
  return fmt::format(
      "pruned: {} of {} layers, {} of {} neurons, {} of {} heads and {} of {} channels, by {} "
      "tokens\n"
      "kept: layers {}; {:.1f}% of the layers' weights, and {:.4g}M of {:.4g}M parameters\n"
      "KL from the original: {:.4f}\n",
      spec.layers.size(), whole.layers.size(), to.mlp.intermediate_size, from.mlp.intermediate_size,
      to.attention.num_heads, from.attention.num_heads, spec.hidden_size, whole.hidden_size, tokens,
      fmt::join(pruned.kept.layers, ","), 100 * spec.layer_weights() / whole.layer_weights(),
      spec.parameter_count() / 1e6, whole.parameter_count() / 1e6, std::max(pruned.kl, 0.0));
}

/// It is null if the folder has none.
Json read_record(const fs::path& folder) {
  const fs::path path = folder / record_name;
  Json record = fs::exists(path) ? read_object(path) : Json();
  if (member(record, "format") != record_format) return {};
  if (member(record, "version") != 1 || !member(record, "size").is_number())
    fail("{}: this is no record of version 1", path.native());
  return record;
}

}  // namespace

double pruned_share(const fs::path& folder) {
  const Json record = read_record(folder);
  return record.is_null() ? 1 : record["size"].get<double>();
}

PrunedModel prune_on(const data::Source& source, const InferenceOptions& o,
                     const nn::PrunedSize& size) {
  const NoGrad no_grad;
  const nn::ModelSpec whole = read_config(o.model);
  // The refit gains from every token. On a GPU, this many fill 1 GiB with a stream in bf16.
  const Int wanted = o.max_tokens.value_or(
      o.device.is_cuda() ? (1 << 29) / std::max<Int>(whole.hidden_size, 512) : 1 << 14);
  Sampler sampler(source, whole);
  const std::vector<data::Document> held_out =
      sampler.take(std::clamp<Int>(wanted / 8, 1, 8192), 8);
  if (held_out.empty()) fail("{}: no document has 2 tokens", data::name_of(source));
  const std::vector<data::Document> others = sampler.take(wanted);
  std::vector<std::vector<Int>> sequences;
  Int tokens = 0;
  for (const data::Document& document : others.empty() ? held_out : others)
    tokens += std::ssize(sequences.emplace_back(document.tokens));

  // The device holds one model at a time, and of the original only its head lives on.
  auto original = nn::Decoder::load(o.model, o.dtype, o.device);
  say("pruning {} on {} tokens\n", o.model, tokens);
  PrunedModel pruned{
      with_memory_advice([&] { return nn::prune(*original, sequences, size, Device::cpu()); },
                         "fusel-distill prune takes less with a smaller --max-tokens"),
      0, ""};
  Int longest = 0;
  for (const data::Document& document : held_out)
    longest = std::max(longest, std::ssize(document.tokens));
  const data::Batch batch = data::pack(held_out, {.seq_len = longest, .device = o.device});
  const Head teacher = original->head(batch.tokens, batch.documents);
  original.reset();
  pruned.model->to(o.device);
  pruned.kl =
      distill(pruned.model->head(batch.tokens, batch.documents), teacher, {.labels = batch.labels})
          .value.item<double>();
  pruned.model->to(Device::cpu());
  if (!std::isfinite(pruned.kl)) fail("{}: the pruned model's KL is {}", o.model, pruned.kl);
  pruned.summary = describe(whole, pruned, tokens);
  return pruned;
}

std::string prune_model(const InferenceOptions& o, const PruneOptions& to) {
  const nn::ModelSpec whole = read_config(o.model);
  const nn::ModelSpec spec = at_place(o.model, [&] { return nn::pruned_spec(whole, to.size); });
  const data::Source source = data::TokenFile(o.tokens, o.token_bits);
  const Tokenizer own = Tokenizer::read(o.model);
  if (!o.allow_tokenizer_mismatch) require_same_ids(source, own);
  const Tokenizer tokenizer = nn::portable_tokenizer(own, spec);
  const nn::LayerSpec& layer = spec.layers[0];
  const std::string recipe =
      hash_of(Json{model_hash(o.model), checksum_of(source), spec.layers.size(), spec.hidden_size,
                   layer.mlp.intermediate_size, layer.attention.num_heads, to_string(o.dtype),
                   o.max_tokens.value_or(0)}
                  .dump());

  ModelFolder folder(to.out, {o.model});
  folder.require_no_run(to.overwrite);
  folder.require_room_for(tokenizer.files, false);
  if (folder.has("model.safetensors") && !to.overwrite) {
    const Json done = read_record(folder.path());
    if (member(done, "recipe") == recipe) return done["summary"];
    fail("{}: the folder has another model; pass --overwrite", to.out);
  }
  if (o.on_start) o.on_start();
  const PrunedModel pruned = prune_on(source, o, to.size);
  pruned.model->set_tokenizer(own);
  const StagedModel staged(*pruned.model, folder.path());
  const auto& [layers, channels, neurons, heads] = pruned.kept;
  const double share = pruned_share(o.model) * spec.layer_weights() / whole.layer_weights();
  const nlohmann::ordered_json record{{"format", record_format}, {"version", 1},
                                      {"recipe", recipe},        {"summary", pruned.summary},
                                      {"kl", pruned.kl},         {"size", share},
                                      {"layers", layers},        {"channels", channels},
                                      {"heads", heads},          {"neurons", neurons}};
  write_atomically(staged.path / record_name, record.dump() + '\n');
  folder.save_model(staged);
  return pruned.summary;
}

}  // namespace fusel::training
