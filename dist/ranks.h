#pragma once

#include <fusel/dist/communicator.h>
#include <fusel/tensor/error.h>

#include <functional>

namespace fusel::dist {

/// All ranks throw this once one of them has printed its error.
struct RankFailed : Error {
  RankFailed(const std::string& message, bool changed) : Error(message), file_changed(changed) {}
  bool file_changed;  ///< whether that was a FileChanged
};

/// Keeps the ranks of a job together when one of them fails. Alone, work just runs and throws.
class Ranks : public Communicator {
 public:
  Ranks() = default;
  Ranks(const Communicator& world) : Communicator(world) {}

  /// This rank alone writes files and messages.
  bool is_first() const { return rank() == 0; }

  /// Runs work that has no collective in it. If it throws, the error waits for the next sum(), and
  /// further work is skipped until then.
  void attempt(const std::function<void()>& work) const;
  /// Sums each number over the ranks. If any rank has an error, the lowest prints it, and all throw
  /// RankFailed.
  std::vector<double> sum(std::vector<double> numbers = {}) const;

  /// Runs such work, however long it takes: the ranks keep telling each other that they are alive,
  /// so the timeout does not count it.
  void on_all(const std::function<void()>& work) const;
  void on_first(const std::function<void()>& work) const;
  /// What `work` gives on the first rank.
  std::int64_t from_first(const std::function<std::int64_t()>& work) const;

  /// Fails with `complaint` on a rank whose description is not that of the first. Machines with
  /// disks of their own may have different files at one path.
  void require_same(
      const std::function<std::string()>& describe,
      const char* complaint =
          "its models, tokens or checkpoint differ from those that rank 0 finds") const;

 private:
  std::shared_ptr<std::exception_ptr> error_ = std::make_shared<std::exception_ptr>();
};

}  // namespace fusel::dist
