#include <fusel/train/detail/models.h>

#include <omp.h>

namespace fusel::training {

DataLoader::DataLoader(const data::Source& source, const DataLoaderOptions& o)
    : source_(source),
      options_(o),
      batching_{.vocab_size = o.vocab_size, .seed = o.seed, .device = o.device},
      generation_{.temperature = o.temperature, .top_p = o.top_p, .seed = o.seed} {
  if (!(o.on_policy >= 0 && o.on_policy <= 1)) fail("--on-policy must be in [0, 1]");
  if (!(o.epochs > 0) ||
      std::min({o.steps.value_or(1), o.step_tokens.value_or(1), o.batch_size.value_or(1),
                o.accumulate, o.max_new_tokens.value_or(1)}) < 1)
    fail("DataLoader: the epochs, the steps and their sizes must be positive");
  if (o.on_policy > 0 && !std::holds_alternative<data::TokenFile>(source))
    fail("--on-policy needs documents, and not a cache");
  choose_lengths();
  if (o.on_policy < 1) batches_ = std::make_unique<data::Batches>(source, batching_);
  if (o.on_policy > 0) prompts_ = rows_of_prompts(std::get<data::TokenFile>(source));
  choose_steps();
}

/// Rows hold the longest document, and for on-policy steps the longest prompt with its answer.
void DataLoader::choose_lengths() {
  const DataLoaderOptions& o = options_;
  const Int limit = o.seq_len.value_or(std::min(o.max_seq_len, data::longest_default_row));
  Int wanted = std::max(o.min_seq_len, data::default_seq_len(source_));
  if (o.on_policy > 0) {
    const auto& file = std::get<data::TokenFile>(source_);
    require_prompts(file);
    Int prompt = 0, answer = 0;
    for (Int number = 0; number < file.documents(); ++number) {
      const Int length = std::ssize(file.prompt(number, INT64_MAX));
      prompt = std::max(prompt, length);
      answer = std::max(answer, file.length(number) - length);
    }
    generation_.max_new_tokens = o.max_new_tokens.value_or(
        std::min({answer > 0 ? answer : 1024, Int{2048}, std::max(limit / 2, limit - prompt)}));
    wanted = std::max(wanted, prompt + max_new_tokens());
  }
  batching_.seq_len = o.seq_len.value_or(std::min(wanted, limit));
  if (o.on_policy > 0 && max_new_tokens() >= seq_len()) {
    fail("--max-new-tokens {} leaves no room for a prompt in --seq-len {}", max_new_tokens(),
         seq_len());
  }
}

data::Rows DataLoader::rows_of_prompts(const data::TokenFile& file) const {
  std::vector<data::Window> windows;
  for (Int number = 0; number < file.documents(); ++number) {
    const Int length = std::ssize(file.prompt(number, options_.vocab_size)) + max_new_tokens();
    if (length <= seq_len() + 1) windows.push_back({number, {0, length}});
  }
  if (windows.empty()) {
    fail("{}: no prompt leaves room for {} new tokens in a row of {}", file.name(),
         max_new_tokens(), seq_len());
  }
  return {windows, seq_len()};
}

void DataLoader::choose_steps() {
  const DataLoaderOptions& o = options_;
  const Int rows = batches_ ? batches_->rows() : prompts_.size(),
            positions = batches_ ? batches_->positions() : prompts_.positions();
  tokens_in_a_row_ = static_cast<double>(positions) / static_cast<double>(rows);
  const auto rows_for = [&](Int tokens) {
    return std::max<Int>(1, std::llround(static_cast<double>(tokens) / tokens_in_a_row_));
  };
  // A default step shrinks so that a pass has 100, since few large steps teach little.
  const Int ranks = job_.size,
            usual = std::clamp<Int>(rows / 100 / ranks, 1, rows_for(default_step_tokens));
  step_rows_ =
      o.step_rows.value_or(o.step_tokens ? std::max(ranks, rows_for(*o.step_tokens))
                                         : ranks * o.batch_size.value_or(usual) * o.accumulate);
  if (step_rows_ < ranks) fail("a step has {} rows, too few for {} ranks", step_rows_, ranks);
  set_batch_size(o.batch_size.value_or((rank_rows() + o.accumulate - 1) / o.accumulate));

  const auto share_of = [&](Int all) {
    return static_cast<double>(step_rows_) / static_cast<double>(std::max<Int>(all, 1));
  };
  passes_in_a_step_ = (1 - o.on_policy) * share_of(rows) + o.on_policy * share_of(prompts_.size());
  const double steps = std::ceil(o.epochs / passes_in_a_step_ * (1 - 1e-12));
  if (steps > INT32_MAX && !o.steps)
    fail("--epochs {} would take over {} steps", o.epochs, INT32_MAX);
  steps_ = o.steps ? *o.steps : static_cast<Int>(steps);
}

void DataLoader::set_batch_size(Int rows) { batch_size_ = std::clamp<Int>(rows, 1, rank_rows()); }

std::unique_ptr<DataLoader> DataLoader::held_out_rollouts(const data::Source& source,
                                                          Int max_tokens) const {
  const auto* file = std::get_if<data::TokenFile>(&source);
  if (!has_rollouts() || file == nullptr || file->documents() == 0) return nullptr;
  for (Int number = 0; number < file->documents(); ++number) {
    if (std::ranges::count(file->counted(number), true) > 0) return nullptr;
  }
  DataLoaderOptions o = options_;
  const Int rows = rows_of_prompts(*file).size();
  o.step_rows = std::max<Int>(job_.size, std::min(rows, max_tokens / seq_len()));
  o.steps = 1, o.on_policy = 1, o.batch_size = batch_size_;
  o.seq_len = seq_len(), o.max_new_tokens = max_new_tokens();
  return std::make_unique<DataLoader>(source, o);
}

std::string DataLoader::hash() const {
  return hash_of(Json{checksum_of(source_), seq_len(), step_rows_, options_.seed,
                      options_.on_policy, has_rollouts() ? max_new_tokens() : 0,
                      options_.temperature, options_.top_p}
                     .dump());
}

std::string describe_packing(const data::Batches& batches) {
  const std::optional<data::Packing>& found = batches.packing();
  if (!found) return {};
  std::string text = fmt::format(
      "{}: {} documents in {} rows of {}, {:.1f}% padding; {} were cut to fit, and {} had nothing "
      "to count\n",
      name_of(batches.source()), found->documents, batches.rows(), batches.max_time(),
      100 * found->padding, found->cut, found->uncounted);
  if (found->left_out == 0) return text;
  return text + std::to_string(found->left_out) +
         " have an answer that is left out, as its prompt leaves no room in a row\n";
}

std::string DataLoader::describe() const {
  std::string text = batches_ ? describe_packing(*batches_) : "";
  if (has_rollouts()) {
    text += fmt::format(
        "on-policy: answers of up to {} tokens; {} prompts are left out, as they leave no room for "
        "that in a row of {}\n",
        max_new_tokens(), data::documents_in(source_) - prompts_.windows(), seq_len());
  }
  return fmt::format(
      "{}steps: {} of {} rows, about {:.0f} tokens, with --batch {}; {:.2f} passes over the data\n",
      text, steps_, step_rows_, step_tokens(), batch_size_,
      passes_in_a_step_ * static_cast<double>(steps_));
}

Int DataLoader::rollouts_before(Int step) const {
  // In floating point, 100 · 0.29 is a little under 29.
  return static_cast<Int>(static_cast<double>(step) * options_.on_policy + 1e-6);
}

std::vector<data::Span> DataLoader::own_rows(Int first) const {
  const auto part = [](data::Span whole, Int number, Int parts) -> data::Span {
    const Int begin = whole.count * number / parts, end = whole.count * (number + 1) / parts;
    return {whole.first + begin, end - begin};
  };
  const data::Span own = part({first, step_rows_}, job_.rank, job_.size);
  std::vector<data::Span> spans((own.count + batch_size_ - 1) / batch_size_);
  for (Int i = 0; data::Span & rows : spans) rows = part(own, i++, std::ssize(spans));
  return spans;
}

std::vector<data::Batch> DataLoader::batches(Int step, const nn::Module& model) {
  if (prefetched_step_ != step) prefetch(step);
  prefetched_step_ = -1;
  // An error in reading waits in the future for its own step.
  std::vector<data::Batch> parts =
      is_on_policy(step) ? roll_out(rollouts_before(step) * step_rows_, model) : prefetched_.get();
  if (step + 1 < steps_) prefetch(step + 1);
  for (data::Batch& part : parts) {
    if (has_rollouts()) part.on_policy = is_on_policy(step);
  }
  return parts;
}

void DataLoader::prefetch(Int step) {
  prefetched_ = {};  // This waits for a read that is under way.
  prefetched_step_ = step;
  if (is_on_policy(step)) return;
  prefetched_ = std::async(
      options_.device.is_cuda() ? std::launch::async : std::launch::deferred, &DataLoader::read,
      this, own_rows((step - rollouts_before(step)) * step_rows_), current_stream(options_.device));
}

std::vector<data::Batch> DataLoader::read(const std::vector<data::Span>& spans, Stream compute) {
  // A new pool of threads would cost more than it saves.
  if (options_.device.is_cuda()) omp_set_num_threads(1);
  const StreamGuard guard(copies_);
  std::vector<data::Batch> parts;
  for (const data::Span rows : spans) {
    const data::Batch& batch = parts.emplace_back(batches_->shuffled(rows.first, rows.count));
    for (const Tensor& x : {batch.tokens, batch.labels, batch.ids, batch.logprobs,
                            batch.tail_logprob, batch.samples}) {
      if (x.defined()) x.record_stream(compute);
    }
  }
  copies_.synchronize();
  return parts;
}

std::vector<data::Batch> DataLoader::roll_out(Int first, const nn::Module& model) {
  const auto* student = dynamic_cast<const nn::Decoder*>(&model);
  if (student == nullptr) fail("DataLoader: on-policy steps need an nn::Decoder");
  generation_.stop_ids = student->tokenizer().stop_ids();
  const std::vector<data::Span> spans = own_rows(first);
  const auto documents_in = [&](data::Span rows) {
    std::vector<Int> numbers;
    for (Int row = rows.first; row < rows.first + rows.count; ++row) {
      for (const data::Window& window : prompts_.shuffled(row, options_.seed))
        numbers.push_back(window.sequence);
    }
    return numbers;
  };
  std::vector<std::vector<Int>> prompts;
  for (const data::Span rows : spans) {
    for (const Int number : documents_in(rows))
      prompts.push_back(std::get<data::TokenFile>(source_).prompt(number, options_.vocab_size));
  }
  // A prompt's draws go by its place in the step, however ranks and batches divide that.
  generation_.first_prompt = first * seq_len() +  // No row has that many prompts.
                             std::ssize(documents_in({first, spans[0].first - first}));
  const std::vector<std::vector<Int>> answers = student->generate(prompts, generation_);

  std::vector<data::Batch> parts;
  for (std::size_t next = 0; const data::Span rows : spans) {
    std::vector<data::Document> documents(documents_in(rows).size());
    Int stopped = 0;
    for (auto& [tokens, counted] : documents) {
      tokens = prompts[next];
      counted.resize(tokens.size(), false);
      std::ranges::copy(answers[next++], std::back_inserter(tokens));
      counted.resize(tokens.size(), true);
      stopped += std::ranges::count(generation_.stop_ids, tokens.back()) > 0 ? 1 : 0;
    }
    data::Batch& batch = parts.emplace_back(data::pack(documents, batching_));
    batch.answers = std::ssize(documents);
    batch.stopped = stopped;
  }
  return parts;
}

}  // namespace fusel::training
