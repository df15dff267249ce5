#pragma once

#include <fusel/dist/communicator.h>

#include <optional>

namespace distill {

/// Ends a command whose error one rank has printed already.
struct Reported {
  bool file_changed;  ///< whether that was a FileChanged
};

/// Keeps the ranks of a command together when one of them fails. Alone, work just runs and throws.
class Ranks : public fusel::dist::Communicator {
 public:
  Ranks() = default;
  Ranks(fusel::Device device, std::chrono::duration<double> timeout)
      : Communicator(world(device, timeout)), timeout_(timeout) {}

  /// This rank alone writes files and messages.
  bool is_first() const { return rank() == 0; }

  /// Runs work that has no collective in it. If it throws, the error waits for the next sum(), and
  /// further work is skipped until then.
  void attempt(const std::function<void()>& work) const;
  /// Sums each number over the ranks. If any rank has an error, the lowest prints it, and all throw
  /// Reported.
  std::vector<double> sum(std::vector<double> numbers = {}) const;

  /// Runs such work, however long it takes: the ranks keep telling each other that they are alive,
  /// so the timeout does not count it.
  void on_all(const std::function<void()>& work) const;
  void on_first(const std::function<void()>& work) const;
  /// What `work` gives on the first rank.
  std::int64_t from_first(const std::function<std::int64_t()>& work) const;

  /// Fails with `complaint` on a rank whose description is not that of the first.
  void require_same(const std::function<std::string()>& describe, const char* complaint) const;
  /// Machines with disks of their own may have different files at one path.
  void require_same_files(const std::function<std::string()>& describe) const;

 private:
  std::chrono::duration<double> timeout_{};
  mutable std::optional<std::string> error_;
  mutable bool file_changed_ = false;
};

/// Ranks that have not agreed on an error often all have it. So all but the first pause here, in
/// which time it can say the error and exit, and the launcher end them.
void let_first_rank_speak(const fusel::dist::Job& job);
/// Prints an error that the other ranks do not know of, and exits without waiting for them.
[[noreturn]] void end_job(const fusel::dist::Job& job, const std::exception& error);

}  // namespace distill
