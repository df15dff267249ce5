#include "oracle.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

namespace oracle {
namespace {

double total(const Values& x) {
  return static_cast<double>(std::accumulate(x.begin(), x.end(), 0.0L));
}

Values normalized(Values x) {
  const double sum = total(x);
  for (double& v : x) v /= sum;
  return x;
}

Values logits(const Model& m, Int row, Int vocab) {
  if (m.weight.empty()) return {&m.values[row * m.width], &m.values[row * m.width] + vocab};
  const double* x = m.values.data() + row * m.hidden;
  Values z(vocab);
  for (Int v = 0; v < vocab; ++v) {
    const double sum = std::transform_reduce(x, x + m.hidden, m.weight.data() + v * m.hidden, 0.0);
    z[v] = m.scale * (sum + (m.bias.empty() ? 0 : m.bias[v]));
    if (m.softcap > 0 && std::isfinite(z[v])) z[v] = m.softcap * std::tanh(z[v] / m.softcap);
  }
  return z;
}

Values softmax(Values z, double temperature) {
  const double top = std::ranges::max(z);
  for (double& v : z) v = std::exp((v - top) / temperature);
  return normalized(z);
}

double x_log(double x, double y) { return x == 0 ? 0 : x * std::log(y); }

/// A row's loss, and its gradient by the logits.
struct Term {
  explicit Term(std::size_t size) : gradient{Values(size), Values(size)} {}
  double loss = 0;
  Gradient gradient;
};

/// For q = softmax(z), with p as given.
Term divergence(const std::string& kind, const Problem& a, const Values& p, const Values& q) {
  const double beta = a.beta;
  Term term(q.size());
  Values pull(q.size());  // q times the derivative by q
  for (std::size_t i = 0; i < q.size(); ++i) {
    if (kind == "cross_entropy" || kind == "forward_kl") {
      term.loss += (kind == "forward_kl" ? x_log(p[i], p[i]) : 0) - x_log(p[i], q[i]);
      pull[i] = -p[i];
    } else if (kind == "reverse_kl") {
      term.loss += x_log(q[i], q[i]) - x_log(q[i], p[i]);
      pull[i] = x_log(q[i], q[i]) - x_log(q[i], p[i]) + q[i];
    } else if (kind == "total_variation") {
      const double even = p[i] * std::exp(a.tie);
      term.loss += std::abs(p[i] - q[i]) / 2;
      pull[i] = q[i] == even ? 0 : q[i] > even ? q[i] / 2 : -q[i] / 2;
    } else if (const double m = beta * p[i] + (1 - beta) * q[i]; m == 0) {
      continue;
    } else if (kind == "skew_forward_kl") {
      term.loss += x_log(p[i], p[i] / m);
      pull[i] = -(1 - beta) * q[i] * p[i] / m;
    } else if (kind == "skew_reverse_kl") {
      term.loss += x_log(q[i], q[i] / m);
      pull[i] = x_log(q[i], q[i] / m) + q[i] * (1 - (1 - beta) * q[i] / m);
    } else {
      pull[i] = (1 - beta) * x_log(q[i], q[i] / m);
      term.loss += beta * x_log(p[i], p[i] / m) + pull[i];
    }
  }
  const double sum = total(pull);
  double size = 1;
  for (const double v : pull) size = std::max(size, std::abs(v));
  for (std::size_t i = 0; i < q.size(); ++i) {
    term.gradient.exact[i] = pull[i] - q[i] * sum;
    term.gradient.terms[i] = std::abs(pull[i]) + q[i] * size;
  }
  return term;
}

std::map<Int, double> stored_masses(const Problem& a, Int row) {
  const Int k = std::ssize(a.ids) / a.rows;
  std::map<Int, double> stored;
  for (Int i = row * k; i < (row + 1) * k; ++i) {
    const auto id = static_cast<Int>(a.ids[i]);
    if (id >= 0 && id < a.vocab && std::isfinite(a.logprobs[i]))
      stored[id] += std::exp(a.logprobs[i]);
  }
  return stored;
}

Int argmax(const Values& x) { return std::ranges::max_element(x) - x.begin(); }

Int teacher_argmax(const Problem& a, Int row) {
  if (a.target != "top_k") return argmax(logits(a.teacher, row, a.vocab));
  const std::map<Int, double> stored = stored_masses(a, row);
  const auto best = std::ranges::max_element(stored, {}, [](auto slot) { return slot.second; });
  return stored.empty() ? -1 : best->first;
}

double entropy(const Values& q) {
  double sum = 0;
  for (const double v : q) sum -= x_log(v, v);
  return sum;
}

double softcap_slope(const Problem& a, double z) {
  const double cap = a.student.softcap;
  return cap > 0 && std::isfinite(z) ? 1 - z * z / (cap * cap) : 1;
}

Term top_k(const Problem& a, const std::string& kind, Int row, const Values& q) {
  const std::map<Int, double> stored = stored_masses(a, row);
  Term term(q.size());
  if (stored.empty()) return term;
  if (a.tail == "drop" || a.tail == "renormalize_teacher") {
    Values p(q.size());
    for (const auto& [id, mass] : stored) p[id] = mass;
    return divergence(kind, a, a.tail == "drop" ? p : normalized(p), q);
  }

  Values p_bins, q_bins, outside = q;
  for (const auto& [id, mass] : stored) {
    p_bins.push_back(mass);
    q_bins.push_back(q[id]);
    outside[id] = 0;
  }
  const double rest = a.tail == "bucket" ? total(outside) : 0;
  if (rest > 0) {
    const double least = kind == "reverse_kl" ? std::pow(2, -24) : 0;
    p_bins.push_back(a.tail_logprob.empty() ? std::max(1 - total(p_bins), least)
                                            : std::exp(a.tail_logprob[row]));
    q_bins.push_back(rest);
  }
  const Term bins = divergence(kind, a, normalized(p_bins), normalized(q_bins));
  term.loss = bins.loss;
  for (const auto part : {&Gradient::exact, &Gradient::terms}) {
    const Values& of_bins = bins.gradient.*part;
    Values& of_columns = term.gradient.*part;
    for (std::size_t v = 0; rest > 0 && v < q.size(); ++v)
      of_columns[v] = of_bins.back() * outside[v] / rest;
    for (std::size_t bin = 0; const auto& [id, mass] : stored) of_columns[id] = of_bins[bin++];
  }
  return term;
}

Term soft_term(const Problem& a, Int row, const Values& z) {
  std::string kind = a.divergence;
  if ((kind == "jsd" || kind == "skew_forward_kl") && a.beta == 0) kind = "forward_kl";
  if ((kind == "jsd" || kind == "skew_reverse_kl") && a.beta == 1) kind = "reverse_kl";
  const Values q = softmax(z, a.temperature);
  if (a.target == "top_k") return top_k(a, kind, row, q);
  const Values given = logits(a.teacher, row, a.vocab);
  if (a.target == "logits") return divergence(kind, a, softmax(given, a.temperature), q);
  const bool as_given = kind == "cross_entropy" || kind == "forward_kl";
  return divergence(kind, a, as_given ? given : normalized(given), q);
}

Term hard_term(const Problem& a, Int label, const Values& z) {
  const auto finite =
      static_cast<double>(std::ranges::count_if(z, [](double v) { return std::isfinite(v); }));
  Values target(z.size());
  for (std::size_t v = 0; v < z.size(); ++v)
    target[v] = std::isfinite(z[v]) ? a.smoothing / finite : 0;
  target[label] += 1 - a.smoothing;
  const Values q = softmax(z, 1);
  Term term = divergence("cross_entropy", a, target, q);
  const double lse = std::ranges::max(z) - std::log(std::ranges::max(q));
  term.loss += a.z_loss * lse * lse;
  for (std::size_t v = 0; v < z.size(); ++v) {
    term.gradient.exact[v] += 2 * a.z_loss * lse * q[v];
    term.gradient.terms[v] += 2 * a.z_loss * std::abs(lse) * q[v];
  }
  return term;
}

void through_head(const Problem& a, Answer& answer) {
  const Model& m = a.student;
  const auto zeros = [](std::size_t size) { return Gradient{Values(size), Values(size)}; };
  answer.hidden = zeros(m.values.size());
  answer.weight = zeros(m.weight.size());
  answer.bias = zeros(m.width);
  // Adds to row i of a gradient the share of logit (r, v), which multiplies it by row j of `other`.
  const auto add = [&](Int r, Int v, Gradient& to, Int i, const Values& other, Int j, Int width) {
    const double g = m.scale * answer.logits.exact[r * m.width + v];
    const double size = std::abs(m.scale) * answer.logits.terms[r * m.width + v];
    if (size == 0) return;
    for (Int h = 0; h < width; ++h) {
      to.exact[i * width + h] += g * other[j * width + h];
      to.terms[i * width + h] += size * std::abs(other[j * width + h]);
    }
  };
  // Each gradient has its own order of loops, in which its row stays in the cache.
  for (Int r = 0; r < a.rows; ++r) {
    for (Int v = 0; v < a.vocab; ++v) add(r, v, answer.hidden, r, m.weight, v, m.hidden);
  }
  const Values one{1};
  for (Int v = 0; v < a.vocab; ++v) {
    for (Int r = 0; r < a.rows; ++r) {
      add(r, v, answer.weight, v, m.values, r, m.hidden);
      add(r, v, answer.bias, v, one, 0, 1);
    }
  }
}

}  // namespace

Answer solve(const Problem& a) {
  Answer answer{.value = Values(a.rows), .hard = Values(a.rows), .soft = Values(a.rows)};
  answer.logits = {Values(a.rows * a.student.width), Values(a.rows * a.student.width)};
  Values weights(a.rows);
  const Int ahead = a.shift ? 1 : 0;
  for (Int r = 0; r < a.rows; ++r) {
    if (a.shift && r % a.length == a.length - 1) continue;
    if (!a.labels.empty() && a.labels[r + ahead] == a.ignore_index) continue;
    weights[r] = a.weights.empty() ? 1 : a.weights[r + ahead];
    answer.count += weights[r] > 0 ? 1 : 0;
  }
  answer.weight_sum = total(weights);
  const double divisor = a.reduction == "mean" ? a.divisor.value_or(answer.weight_sum) : 1;

  for (Int r = 0; r < a.rows; ++r) {
    if (weights[r] == 0) continue;
    const Values z = logits(a.student, r, a.vocab);
    const Int label = a.labels.empty() ? -1 : static_cast<Int>(a.labels[r + ahead]);
    const Term hard = a.hard_weight != 0 ? hard_term(a, label, z) : Term(z.size());
    const bool taught = a.target != "none" && a.soft_weight != 0;
    const Term soft = taught ? soft_term(a, r, z) : Term(z.size());
    const double share = weights[r] / divisor;
    answer.hard[r] = share * hard.loss;
    answer.soft[r] = share * soft.loss;
    answer.value[r] = a.hard_weight * answer.hard[r] + a.soft_weight * answer.soft[r];
    answer.correct += argmax(z) == label ? 1 : 0;
    answer.agreement += taught && argmax(z) == teacher_argmax(a, r) ? 1 : 0;
    answer.entropy += entropy(softmax(z, 1));
    answer.soft_entropy += entropy(softmax(z, a.temperature));

    const double upstream = share * a.upstream[a.reduction == "none" ? r : 0];
    const double of_soft = a.soft_weight / a.temperature;
    for (Int v = 0; v < a.vocab; ++v) {
      answer.logits.exact[r * a.student.width + v] =
          upstream * softcap_slope(a, z[v]) *
          (a.hard_weight * hard.gradient.exact[v] + of_soft * soft.gradient.exact[v]);
      answer.logits.terms[r * a.student.width + v] =
          std::abs(upstream) *
          (a.hard_weight * hard.gradient.terms[v] + of_soft * soft.gradient.terms[v]);
    }
  }
  if (a.reduction != "none") {
    for (Values* part : {&answer.value, &answer.hard, &answer.soft}) *part = {total(*part)};
  }
  if (!a.student.weight.empty()) through_head(a, answer);
  return answer;
}

Answer solve_log_probs(const Problem& a, const Values& entropy_upstream) {
  const Int k = std::ssize(a.ids) / a.rows, width = a.student.width;
  Answer answer{.value = Values(a.rows * k), .hard = Values(a.rows, -1), .soft = Values(a.rows)};
  answer.logits = {Values(a.rows * width), Values(a.rows * width)};
  for (Int r = 0; r < a.rows; ++r) {
    const double weight = a.weights.empty() ? 1 : a.weights[r];
    if (weight == 0) continue;
    const Values z = logits(a.student, r, a.vocab), q = softmax(z, a.temperature);
    const double row_entropy = entropy(q);
    answer.hard[r] = static_cast<double>(argmax(z));
    answer.soft[r] = weight * row_entropy;
    const auto add = [&](Int v, double term) {
      answer.logits.exact[r * width + v] += weight / a.temperature * softcap_slope(a, z[v]) * term;
      answer.logits.terms[r * width + v] += weight / a.temperature * std::abs(term);
    };
    for (Int v = 0; v < a.vocab; ++v) {
      add(v, -entropy_upstream[r] * x_log(q[v], q[v]));
      add(v, -entropy_upstream[r] * q[v] * row_entropy);
    }
    for (Int i = r * k; i < (r + 1) * k; ++i) {
      const auto id = static_cast<Int>(a.ids[i]);
      if (id < 0) continue;
      answer.value[i] = weight * std::log(q[id]);
      add(id, a.upstream[i]);
      for (Int v = 0; v < a.vocab; ++v) add(v, -a.upstream[i] * q[v]);
    }
  }
  if (!a.student.weight.empty()) through_head(a, answer);
  return answer;
}

}  // namespace oracle
