#pragma once
// What is timed. docs/performance.md describes the kinds.

#include <fusel/fusel.h>

#include <array>

namespace bench {

using Int = std::int64_t;

enum class Kind : std::uint8_t {
  topk_logits,
  jsd_heads,
  probs_logits,
  ce_logits,
  ce_head,
  topk_head,
  select_head
};

/// In the order of Kind.
inline constexpr std::array kind_names{"topk_logits", "jsd_heads", "probs_logits", "ce_logits",
                                       "ce_head",     "topk_head", "select_head"};

struct Workload {
  Kind kind;
  fusel::DType dtype;
  Int rows, vocab, hidden = 0, teacher_hidden = 0, k = 0;
  fusel::Divergence divergence = fusel::Divergence::forward_kl;
  fusel::Tail tail = fusel::Tail::bucket;
  Int chunk_rows = 0;  // 0 for the library's choice
  double skipped = 0;  // the share of rows
  bool forward_only = false;
  bool unit_normal = false;     // a head's weights; else its logits have a deviation of 3
  bool factor_outside = false;  // of probs_logits; else in soft_weight
  bool overwrite = false;
  bool metrics = false, softcap = false;  // the cap is 30, as in Gemma 2
  bool per_row = false;                   // ce_head through log_probs()
  bool frozen = false;                    // the student's head has no gradient
  bool soft_only = false;                 // jsd_heads without labels
  bool close = false;                     // its teacher is the student, but for logits 0.001 apart
  /// "target" for those in the manual's table, "trainer" for the calls that trainers make, "sweep"
  /// for ce_head's chunk sizes, or "more".
  std::string group = "more";

  std::string name() const;
};

/// Every workload, at sizes that suit the device.
std::vector<Workload> standard_workloads(fusel::Device device);

/// One call of a loss. A workload's result is the sum of its calls' values, each times `factor`.
struct Call {
  fusel::Student student;
  std::optional<fusel::Teacher> teacher;  // unset for cross_entropy() on options.labels
  fusel::LossOptions options;
  double factor = 1;
  bool per_row = false;  // the fused method goes through log_probs()
  Int select = 0;        // the k of top_k(), whose values' sum then stands for the loss

  fusel::Loss operator()() const;
  /// The student's tensors that get a gradient.
  std::vector<fusel::Tensor> leaves() const;
};

/// Draws the workload's inputs.
std::vector<Call> draw(const Workload& workload, fusel::Device device);

}  // namespace bench
