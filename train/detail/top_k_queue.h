#pragma once

#include <fusel/train/detail/common.h>

namespace fusel::train {

/// Runs a teacher on one batch after another. Every rank pushes all batches, and runs one of each
/// round. The first rank checks and writes a round while the devices work on the next one.
class TopKQueue {
 public:
  /// It gets the batch's tokens and the teacher's top k, on the CPU of the first rank.
  using Store = std::function<void(const data::CachedSequence& batch)>;

  TopKQueue(const nn::Decoder& teacher, const InferenceOptions& options, const CacheOptions& to)
      : teacher_(teacher), o_(options), to_(to) {}

  /// `tokens` are on the CPU.
  void push(Tensor tokens, std::vector<Int> documents, Store store);
  void flush();

 private:
  struct Work {
    Tensor tokens;
    std::vector<Int> documents;
    Store store;
  };
  /// One batch for each rank, or fewer at the end. The results are [ranks, most rows, ...].
  struct Round {
    std::vector<Work> batches{};
    Tensor ids{}, logprobs{}, tail_logprob{};
  };

  void advance();
  void run(Round& round) const;
  static void write(const Round& round);

  const nn::Decoder& teacher_;
  const InferenceOptions& o_;
  const CacheOptions& to_;
  Round filling_, running_;
};

}  // namespace fusel::train
