#include "output_folder.h"
#include "pipeline.h"
#include "progress.h"

#include <regex>

namespace distill {
namespace {

/// Names all that decides a cache's content. A cache that was begun with the sampled hashes keeps
/// its name, so that it can be finished.
std::string source_of(const Settings& s, const data::TokenFile& tokens, Int total) {
  const auto named = [&](const std::string& teacher, const std::string& file) {
    return fmt::format("teacher {} in {}, {} tokens of {}, windows of {}, top {}", teacher,
                       to_string(s.dtype), total, file, s.seq_len, s.top_k);
  };
  const std::optional<data::CacheInfo> begun = data::cache_info(s.out);
  if (begun && !begun->source.starts_with("teacher xxh3:"))
    return named(sampled_hash(s.teacher), sampled_hash(s.tokens, s.token_bits));
  return named("xxh3:" + model_hash(s.teacher),
               fmt::format("{} in xxh3:{}", tokens.size(), tokens.checksum()));
}

/// A cache that has been begun keeps the settings in its name.
void adopt_settings(Settings& s) {
  const std::optional<data::CacheInfo> begun = data::cache_info(s.out);
  const std::regex named(R"(teacher \S+ in (\w+), .*, windows of (\d+), top (\d+).*)");
  std::smatch found;
  if (!begun || !std::regex_match(begun->source, found, named)) return;
  at_place(s.out + ": it holds a cache of another source", [&] {
    s.flags.adopt({{"--dtype", found[1]},
                   {"--seq-len", Json::parse(found[2].str())},
                   {"--top-k", Json::parse(found[3].str())},
                   {"--temperature", begun->temperature}});
  });
}

void show(Progress& progress, Int done, Int total, Int first, const char* unit) {
  progress.show(done, fmt::format("{}/{} {}, {:.0f} a second", done, total, unit,
                                  static_cast<double>(done - first) / progress.seconds()));
}

void cache_stream(const data::TokenFile& tokens, Int total, const data::BatchOptions& batching,
                  Pipeline& pipeline, data::CacheWriter* writer, Int stored) {
  const Int added = tokens.provenance().bos_id ? 1 : 0;
  const Int first = std::min(total, stored * (batching.seq_len - added));
  if (first > 0) say("the cache has {} of the {} tokens already\n", first, total);
  Int done = first;
  Progress progress(first, total);
  const auto store = [&](const data::CachedSequence& batch) {
    for (Int i = 0; i < batch.tokens.size(0); ++i) {
      const auto row = [i](const Tensor& x) { return select(x, 0, i); };
      writer->add(
          {row(batch.tokens), row(batch.ids), row(batch.logprobs), row(batch.tail_logprob)});
    }
    show(progress, done += batch.tokens.numel() - added * batch.tokens.size(0), total, first,
         "tokens");
  };
  data::for_each_batch(tokens, stored, batching,
                       [&](const Tensor& batch) { pipeline.push(batch, {}, store); });
  pipeline.flush();
}

/// A document of a packed batch, with its last label as one more token. The teacher says nothing
/// where there is no label.
data::CachedSequence document_at(const data::CachedSequence& batch, const Tensor& labels, Int first,
                                 Int length) {
  const auto own = [&](const Tensor& x) { return narrow(flatten(x, 0, 1), 0, first, length); };
  const auto taught = [&](const Tensor& x, double otherwise) {
    const Tensor counts = own(labels) >= 0, nothing = full_like(narrow(own(x), 0, 0, 1), otherwise);
    return cat({where(x.dim() == 3 ? unsqueeze(counts, 1) : counts, own(x), nothing), nothing});
  };
  return {cat({own(batch.tokens), narrow(own(labels), 0, length - 1, 1)}), taught(batch.ids, -1),
          taught(batch.logprobs, -std::numeric_limits<double>::infinity()),
          taught(batch.tail_logprob, 0)};
}

/// The documents are stored in the order of their rows, which does not depend on --batch.
void cache_documents(const data::Batches& batches, Int batch_size, Pipeline& pipeline,
                     data::CacheWriter* writer, Int stored) {
  if (stored > 0) say("the cache has {} sequences already\n", stored);
  std::optional<Progress> progress;
  for (Int row = 0, first_row = 0; row < batches.rows();) {
    const data::Batch batch = batches.in_order(row, batch_size);
    const std::vector<Int> labels = batch.labels.to_vector<Int>();
    std::vector<std::pair<Int, Int>> wanted;
    for (Int first = 0; const Int length : batch.documents) {
      // A document ends in a label, and padding does not.
      if (labels[first + length - 1] >= 0 && stored-- <= 0) wanted.emplace_back(first, length);
      first += length;
    }
    if (!wanted.empty() && !progress) progress.emplace(first_row = row, batches.rows());
    row += batch.tokens.size(0);
    if (wanted.empty()) continue;
    pipeline.push(batch.tokens, batch.documents,
                  [&, wanted, row, first_row, batch](const data::CachedSequence& found) {
                    for (const auto& [first, length] : wanted)
                      writer->add(document_at(found, batch.labels, first, length));
                    show(*progress, row, batches.rows(), first_row, "rows");
                  });
  }
  pipeline.flush();
}

/// All that `cache` checks and loads before the teacher runs. Only the first rank has a writer.
struct Caching {
  explicit Caching(Settings& s)
      : tokens(s.tokens, s.token_bits),
        total(std::min(tokens.size(), s.max_tokens.value_or(INT64_MAX))) {
    const nn::ModelSpec spec = read_config(s.teacher);
    const Tokenizer tokenizer = Tokenizer::read(s.teacher);
    adopt_settings(s);
    plan_inference({spec}, tokens, s);
    require_positions(spec, "teacher", std::min(s.seq_len, total), s);
    require_same_ids(tokens, tokenizer, s);
    tokens.require_below(spec.vocab_size);
    batching = s.batching(spec.vocab_size, total);
    batching.device = Device::cpu();  // The pipeline moves what the teacher needs.
    if (tokens.documents() > 0) packed.emplace(tokens, batching);
    refuse_model_in(s.out);
    teacher = nn::Decoder::load(s.teacher, s.dtype, s.device);
    if (!s.ranks.is_first()) return;
    data::CacheInfo info{spec.vocab_size, s.objective.temperature, source_of(s, tokens, total),
                         packed.has_value()};
    // A cache of cut documents without this mark has windows that do not see their prompts.
    const data::Packing found = packed ? packed->packing().value() : data::Packing{};
    const bool is_unmarked = found.cut + found.left_out > 0 && data::cache_info(s.out) == info;
    if (found.cut + found.left_out > 0 && !is_unmarked) info.source += ", overlapping";
    writer = std::make_unique<data::CacheWriter>(s.out, info, s.shard_rows,
                                                 tokenizer_of(tokens, tokenizer).files);
    if (is_unmarked && !writer->finished())
      fail("{}: this cache has cut long documents off their prompts; choose another --out", s.out);
  }

  data::TokenFile tokens;
  Int total;
  data::BatchOptions batching;
  std::optional<data::Batches> packed;
  std::unique_ptr<nn::Decoder> teacher;
  std::unique_ptr<data::CacheWriter> writer;
};

}  // namespace

void make_cache(Settings& s) {
  std::unique_ptr<Caching> c;
  s.ranks.on_all([&] { c = std::make_unique<Caching>(s); });
  s.ranks.require_same_files([&] {
    return model_hash(s.teacher) + c->tokens.checksum() + s.flags.values(Role::recipe).dump();
  });
  s.batch = c->batching.batch_size = s.ranks.from_first([&] { return s.batch; });
  data::CacheWriter* writer = c->writer.get();
  const Int stored = s.ranks.from_first([&] { return writer->size(); });
  if (s.ranks.from_first([&] { return writer->finished(); }) == 0) {
    announce_device(s);
    if (c->packed) announce_packing(*c->packed);
    const NoGrad no_grad;
    Pipeline pipeline(*c->teacher, s);
    c->packed ? cache_documents(*c->packed, s.batch, pipeline, writer, stored)
              : cache_stream(c->tokens, c->total, c->batching, pipeline, writer, stored);
  }
  s.ranks.on_first([&] {
    writer->finish();
    fmt::print("{}: {} sequences, {} tokens\n", s.out, writer->size(), c->total);
  });
}

}  // namespace distill
