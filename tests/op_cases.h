#pragma once
// What the files of the table of ops share.

#include "reference.h"

#include <algorithm>
#include <numbers>
#include <numeric>

namespace fusel::test::cases {

using Int = std::int64_t;
using Cases = std::vector<OpCase>;
using T = const Tensors&;
using A = const Arrays&;
using At = const Ids&;
using Lane = const Values&;

inline double total(Lane x) { return std::accumulate(x.begin(), x.end(), 0.0); }
inline double average(Lane x) { return total(x) / static_cast<double>(x.size()); }
inline double first_max(Lane x) {
  return static_cast<double>(std::ranges::max_element(x) - x.begin());
}
inline double smallest(Lane x) { return *std::ranges::min_element(x); }
inline double largest(Lane x) { return *std::ranges::max_element(x); }

inline double log_sum_exp(Lane x) {
  double sum = 0;
  for (const double v : x) sum += std::exp(v);
  return std::log(sum);
}

inline double dot(Lane a, Lane b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }
inline Int whole(double x) { return static_cast<Int>(x); }

// Each adds its ops, with r rows and c columns as the main sizes.
void add_unary(Cases& cases, Int r, Int c);
void add_binary(Cases& cases, Int r, Int c);
void add_reductions(Cases& cases, Int r, Int c);

}  // namespace fusel::test::cases
