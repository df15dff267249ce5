#pragma once

#include <fusel/train/detail/common.h>

namespace fusel::training {

/// One line of what `generate` writes.
struct Completion {
  Json id;  // the record's, or null
  std::vector<Int> prompt, completion{};
};

/// The owner of the file that `generate` writes. Until all are there, the lines gather in
/// FILE.unfinished, from which a command that was stopped goes on.
class Completions {
 public:
  /// The recipe of FILE.unfinished, or null if it has no lines.
  static Json begun_recipe(const fs::path& path);

  /// `recipe` has the settings that decide the lines. Those of an earlier try are kept for as long
  /// as they are whole and continue `asked(i)`, of which there are `total`. With `overwrite`, the
  /// lines of another recipe go; without it, they are refused.
  Completions(const fs::path& path, const Json& recipe, std::vector<Int> stop_ids, Int total,
              const std::function<Completion(Int)>& asked, bool overwrite);

  const fs::path& unfinished() const { return unfinished_; }
  /// Whether this very command has finished before.
  bool is_done() const { return is_done_; }
  const Written& written() const { return written_; }

  void add(const Completion& line);
  void finish();

 private:
  /// Refuses what it may not replace, and says whether the file is this command's result.
  bool check_output() const;
  bool stops(const Completion& line) const;
  void count(const Completion& line);

  fs::path path_, unfinished_;
  Descriptor file_{unfinished_, O_RDWR | O_CREAT | O_APPEND};
  std::string recipe_hash_;
  std::vector<Int> stop_ids_;
  Int total_;
  bool overwrite_, has_lines_ = false, is_done_ = false;
  Written written_;
  std::shared_ptr<void> remover_;  // It deletes an unfinished file that has nothing to go on from.
};

}  // namespace fusel::training
