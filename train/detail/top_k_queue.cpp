#include <fusel/train/detail/top_k_queue.h>

namespace fusel::train {

void TopKQueue::push(Tensor tokens, std::vector<Int> documents, Store store) {
  filling_.batches.push_back({std::move(tokens), std::move(documents), std::move(store)});
  if (std::ssize(filling_.batches) == o_.ranks.size()) advance();
}

void TopKQueue::flush() {
  while (!filling_.batches.empty() || !running_.batches.empty()) advance();
}

void TopKQueue::advance() {
  Round done = std::exchange(running_, std::exchange(filling_, {}));
  const bool writes = o_.ranks.is_first() && !done.batches.empty();
  for (Tensor* x : {&done.ids, &done.logprobs, &done.tail_logprob})
    *x = writes ? x->to(Device::cpu()) : Tensor{};
  // The ranks agree on errors here, where the devices are idle and nothing bad is yet written.
  o_.ranks.sum();
  if (!running_.batches.empty()) run(running_);
  if (writes) o_.ranks.attempt([&] { write(done); });
}

void TopKQueue::run(Round& round) const {
  const dist::Ranks& ranks = o_.ranks;
  const Int k = std::min(to_.top_k, teacher_.vocab_size());  // top_k() refuses a larger one.
  Int rows = 0;
  for (const Work& batch : round.batches) rows = std::max(rows, batch.tokens.numel());
  round.ids = empty({ranks.size(), rows, k}, DType::i32, o_.device);
  round.logprobs = empty({ranks.size(), rows, k}, DType::f32, o_.device);
  round.tail_logprob = empty({ranks.size(), rows}, DType::f32, o_.device);
  const auto own = [&](const Tensor& all) { return select(all, 0, ranks.rank()); };
  const auto teach = [&] {
    if (ranks.rank() >= std::ssize(round.batches)) return;
    const Work& batch = round.batches[ranks.rank()];
    const TopK top = top_k(teacher_.head(batch.tokens.to(o_.device), batch.documents), to_.top_k,
                           {.temperature = to_.temperature});
    for (const auto& [all, found] : {std::pair{round.ids, top.ids},
                                     {round.logprobs, top.logprobs},
                                     {round.tail_logprob, top.tail_logprob}})
      narrow(own(all), 0, 0, batch.tokens.numel()).copy_(flatten(found, 0, 1));
  };
  ranks.attempt([&] { with_memory_advice(teach); });
  for (const Tensor& all : {round.ids, round.logprobs, round.tail_logprob})
    ranks.all_gather(all, own(all));
}

void TopKQueue::write(const Round& round) {
  for (Int rank = 0; const Work& batch : round.batches) {
    const Int rows = batch.tokens.size(0), time = batch.tokens.size(1);
    const auto own = [&](const Tensor& all) {
      const Tensor found = narrow(select(all, 0, rank), 0, 0, rows * time);
      return view(found, all.dim() == 3 ? Shape{rows, time, all.size(2)} : Shape{rows, time});
    };
    batch.store({batch.tokens, own(round.ids), own(round.logprobs), own(round.tail_logprob)});
    ++rank;
  }
}

}  // namespace fusel::train
