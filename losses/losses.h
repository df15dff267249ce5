#pragma once
// Two functions cover every pairing of student and teacher. docs/losses.md has the formulas.
// Leading dimensions are rows, V is the vocabulary, q the student's distribution, p the teacher's.

#include <fusel/tensor/tensor.h>

#include <optional>
#include <variant>

namespace fusel {

/// Logits that are yet to be computed: scale * (hidden · weightᵀ + bias), and then
/// softcap * tanh(· / softcap) if softcap > 0. `hidden` is [..., H], `weight` [V, H] of the same
/// dtype, and `bias` [V] or undefined. A fused loss holds only a chunk of rows' logits at a time.
struct Head {
  Tensor hidden{}, weight{}, bias{};
  double scale = 1, softcap = 0;
};

/// A teacher's probabilities, [..., V]. Cross-entropy and forward KL use them as given; the other
/// divergences renormalise each row.
struct Probs {
  Tensor values{};
};

/// What a top-k loss does about the ids that were not stored.
enum class Tail : std::uint8_t {
  bucket,               ///< one more bin on both sides, for all the rest
  drop,                 ///< p is 0 there
  renormalize_teacher,  ///< p is 0 there, and sums to 1 over the stored ids
  renormalize_both,     ///< p and q both sum to 1 over the stored ids
};

inline constexpr std::int64_t max_top_k = 1024;

/// A teacher's likeliest ids and their log-probabilities, [..., K]. A slot with id -1 or
/// log-probability -inf is empty, and repeated ids add up. For `bucket`, `tail_logprob` [...] may
/// give the mass of the rest exactly.
struct TopK {
  Tensor ids{}, logprobs{};
  Tail tail = Tail::bucket;
  Tensor tail_logprob{};
  /// What the teacher's logits were divided by. A loss at another temperature is refused, since the
  /// tail cannot be recomputed. Unset, it is taken to be the loss's.
  std::optional<double> temperature{};
  /// Ids that were drawn from the rest, [..., M]. They are for with_samples(); a loss reads none.
  Tensor samples{};
};

/// A plain Tensor is logits, [..., V]. The teacher gets no gradient.
using Student = std::variant<Tensor, Head>;
using Teacher = std::variant<Tensor, Head, Probs, TopK>;

enum class Divergence : std::uint8_t {
  cross_entropy,    ///< -Σ p log q
  forward_kl,       ///< KL(p‖q)
  reverse_kl,       ///< KL(q‖p)
  jsd,              ///< β KL(p‖m) + (1 - β) KL(q‖m), with m = βp + (1 - β)q
  total_variation,  ///< ½ Σ |p - q|, which is 1 minus a draft model's acceptance rate
  skew_forward_kl,  ///< KL(p‖m)
  skew_reverse_kl,  ///< KL(q‖m)
};

enum class Reduction : std::uint8_t { mean, sum, none };

enum class Method : std::uint8_t {
  fused,  ///< row kernels, and chunks of rows for a Head
  dense,  ///< the definition, in ordinary ops on the whole logits
};

/// A row's loss is soft_weight * soft + hard_weight * hard. A term of weight 0 is not evaluated.
struct LossOptions {
  // The objective. For distill() alone: cross_entropy() refuses them.
  Divergence divergence = Divergence::forward_kl;
  double beta = 0.5;       ///< the teacher's share of m; 0 means forward_kl and 1 reverse_kl
  double temperature = 1;  ///< divides logits in the soft term; no T² factor is implied
  double soft_weight = 1;
  Tensor labels{};
  double hard_weight = 0;

  // The hard term.
  double label_smoothing = 0;
  double z_loss = 0;  ///< the factor of logsumexp(logits)²

  // What counts, and how it is reduced.
  std::int64_t ignore_index = -100;  ///< a row with this label is skipped in both terms
  bool shift = false;                ///< position t takes the label and weight of t + 1
  Tensor weights{};                  ///< one a row, boolean or not negative; 0 skips the row
  std::optional<std::int64_t> vocab_size{};  ///< only this many columns count, on both sides
  Reduction reduction = Reduction::mean;
  std::optional<double> divisor{};  ///< of `mean`, in place of the sum of the weights

  // How it is computed.
  Method method = Method::fused;
  std::optional<std::int64_t> chunk_rows{};  ///< rows of a Head worked on at once
  bool overwrite_logits = false;  ///< the gradient may take their memory; using them then throws
  bool metrics = false;           ///< also fill the last four fields of Loss
  /// How many rows have a label, if the host knows. A loss on a Head then need not wait to learn
  /// it, and a wrong number is an error. On logits or with `weights` it is not used.
  std::optional<std::int64_t> counted_rows{};
};

struct Loss {
  Tensor value{};         ///< f32, or f64 for an f64 student; the only one with a history
  Tensor hard{}, soft{};  ///< the two terms without their weights, reduced as `value` is
  Tensor count{};         ///< the rows that counted, i64
  Tensor weight_sum{};    ///< the sum of their weights
  Tensor correct{};       ///< how many of them have the label as their argmax, i64
  Tensor entropy{};       ///< the sum over them of q's entropy at temperature 1
  Tensor agreement{};     ///< how many have the teacher's argmax, i64; 0 without a soft term
  Tensor soft_entropy{};  ///< as `entropy`, at the loss's temperature
};

/// The hard term alone. `labels` is i64 or i32, one a row.
Loss cross_entropy(const Student& student, const Tensor& labels, const LossOptions& options = {});

Loss distill(const Student& student, const Teacher& teacher, const LossOptions& options = {});

std::vector<Divergence> all_divergences();
std::vector<Tail> all_tails();

/// The name of the enumerator, which is also its name in flags and in Python.
std::string to_string(Divergence divergence);
std::string to_string(Tail tail);
std::string to_string(Reduction reduction);
std::string to_string(Method method);

}  // namespace fusel
