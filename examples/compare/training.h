#pragma once
// The models, and the runs that are compared.

#include <fusel/fusel.h>

#include "corpus.h"

namespace compare {

struct Settings {
  fusel::Device device;
  fusel::DType dtype = fusel::DType::f32;
  std::uint64_t seed = 0;
  std::int64_t steps = 0, teacher_steps = 0, batch = 0, context = 3;
  std::int64_t width = 0, teacher_width = 0, top_k = 32;
  double lr = 3e-3;
  fusel::Tail tail = fusel::Tail::bucket;
  fusel::LossOptions objective{.hard_weight = 0.5};
};

struct Run {
  std::string name;
  std::vector<double> losses{};
  double heldout_perplexity = 0;
  double ms_per_step = 0;             // the median
  std::size_t peak_bytes = 0;         // of a step, models and optimizer included
  std::int64_t warm_allocations = 0;  // the allocator's calls upstream in the second half
};

/// Trains the teacher, a student on labels alone, and then the five distilled students, in that
/// order. Progress goes to stderr.
std::vector<Run> train_all(const Corpus& corpus, const Settings& settings);

}  // namespace compare
