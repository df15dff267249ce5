#pragma once
// From token files and caches to batches.

#include "commands.h"

namespace distill {

/// Calls f with the consecutive windows of `seq_len` that cover tokens [first, end), a [batch,
/// time] tensor at a time. The last window may be shorter, and then comes alone.
void each_batch(const fusel::data::TokenFile& tokens, Int first, Int end, Int vocab,
                const Settings& settings, const std::function<void(const fusel::Tensor&)>& f);

/// A hash of a file, or of samples from a folder's config and safetensors, which may be huge.
std::string fingerprint(const std::string& path);

struct Batch {
  fusel::Tensor tokens, labels;  // [batch, time]; rows that do not count have the label -100
  std::optional<fusel::TopK> teacher;
  Int counted = 0;
};

/// The training windows, shuffled anew on each pass. A batch depends on its number alone, so a run
/// resumes exactly.
class Batches {
 public:
  Batches(const Settings& settings, Int vocab);

  Batch operator[](Int number);

 private:
  struct Window {
    Int sequence, first, rows;
  };

  Window window(Int number);
  void list_cached_windows(const fusel::data::TeacherCache& cache);

  const Settings& settings_;
  Int vocab_;
  std::optional<fusel::data::TokenFile> tokens_;
  std::optional<fusel::data::TeacherCache> cache_;
  std::vector<Window> windows_;
  std::vector<Int> order_;
  Int pass_ = -1;
};

}  // namespace distill
