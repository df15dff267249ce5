#pragma once

#include <fusel/io/detail/file.h>

#include "commands.h"

#include <fstream>

namespace distill {

/// The owner of the file that `generate` writes. Until all are there, the lines gather in
/// FILE.unfinished, from which a command that was stopped goes on.
class Completions {
 public:
  using Ids = std::vector<Int>;

  /// `recipe` has the settings that decide the lines, which those of an earlier try must equal.
  /// Its lines are kept for as long as they are whole and have these `total` prompts.
  Completions(const fs::path& path, const Json& recipe, Ids stop_ids, Int total,
              const std::function<Ids(Int)>& prompt);
  /// Leaves no file that has no line.
  ~Completions();

  const fs::path& unfinished() const { return unfinished_; }
  Int size() const { return size_; }
  Int tokens() const { return tokens_; }
  /// How many completions end with a stop token.
  Int stopped() const { return stopped_; }

  void add(const Ids& prompt, const Ids& completion);
  void finish();

 private:
  void count(const Ids& completion);

  fs::path path_, unfinished_;
  Descriptor lock_;
  std::ofstream file_;
  Ids stop_ids_;
  Int size_ = 0, tokens_ = 0, stopped_ = 0;
};

}  // namespace distill
