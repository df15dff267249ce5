#include "feed.h"

#include <omp.h>

namespace distill {

Feed::Feed(const Settings& s, const Inputs& inputs)
    : s_(s), batching_(s.batching(inputs.vocab_size(s))), generation_(s.generation) {
  if (inputs.cache) batches_.emplace(*inputs.cache, batching_);
  if (!inputs.tokens) return;
  // If every step is on-policy, the documents need no answers.
  if (s.on_policy < 1) batches_.emplace(*inputs.tokens, batching_);
  if (s.on_policy > 0) prompts_.emplace(*inputs.tokens, generation_.max_new_tokens, batching_);
  generation_.stop_ids = inputs.stop_ids;
  generation_.seed = s.seed;
  generation_.vocab_size = batching_.vocab_size;
}

void Feed::announce() const {
  if (batches_) announce_packing(s_.cache.empty() ? s_.tokens : s_.cache, *batches_);
  if (prompts_) warn_of_missing_prompts(prompts_->missing());
}

Int Feed::on_policy_before(Int step) const {
  // In floating point, 100 · 0.29 is a little under 29.
  return static_cast<Int>(static_cast<double>(step) * s_.on_policy + 1e-6);
}

data::Batch Feed::sample() {
  return batches_ ? (*batches_)[0] : data::pack({{{0, 0}, {false, true}}}, batching_);
}

std::future<std::vector<data::Batch>> Feed::start(Int step, const nn::Decoder& student) {
  const Int written = on_policy_before(step);
  if (is_on_policy(step))
    return std::async(std::launch::deferred, &Feed::write, this, written * s_.accumulate,
                      std::cref(student));
  return std::async(s_.device.is_cuda() ? std::launch::async : std::launch::deferred, &Feed::read,
                    this, (step - written) * s_.accumulate, current_stream(s_.device));
}

std::vector<data::Batch> Feed::read(Int first, Stream compute) {
  // A new pool of threads would cost more than it saves.
  if (s_.device.is_cuda()) omp_set_num_threads(1);
  const StreamGuard guard(copies_);
  std::vector<data::Batch> parts;
  for (Int i = 0; i < s_.accumulate && batches_; ++i) {
    const data::Batch& batch = parts.emplace_back((*batches_)[first + i]);
    for (const Tensor& x :
         {batch.tokens, batch.labels, batch.ids, batch.logprobs, batch.tail_logprob}) {
      if (x.defined()) x.record_stream(compute);
    }
  }
  copies_.synchronize();
  return parts;
}

std::vector<data::Batch> Feed::write(Int first, const nn::Decoder& student) {
  std::vector<data::Batch> parts;
  // A prompt's draws go by its place in the step, however ranks and batches divide that.
  const Int step_row = first * s_.ranks.size() * s_.batch;
  for (Int i = 0; i < s_.accumulate && prompts_; ++i) {
    const std::vector<std::vector<Int>> prompts = (*prompts_)[first + i];
    generation_.first_prompt = step_row * s_.seq_len +  // No row has that many prompts.
                               prompts_->count(step_row, batching_.first_row(first + i));
    std::vector<data::Document> documents;
    for (const std::vector<Int>& turn : student.generate(prompts, generation_)) {
      data::Document document{prompts[documents.size()], {}};
      document.counted.resize(document.tokens.size(), false);
      document.tokens.insert(document.tokens.end(), turn.begin(), turn.end());
      document.counted.resize(document.tokens.size(), true);
      documents.push_back(std::move(document));
    }
    parts.push_back(data::pack(documents, batching_));
  }
  return parts;
}

}  // namespace distill
