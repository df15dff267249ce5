#pragma once

#include <fusel/dist/job.h>
#include <fusel/tensor/tensor.h>

#include <chrono>

namespace fusel::dist {

/// The collectives of a job's ranks, through NCCL on GPUs and Open MPI on the CPU. Either is loaded
/// only when there are several ranks. Copies share one connection.
///
/// All ranks must make the same calls in the same order, from one thread each. Tensors must be
/// contiguous and on device(). The work goes on the current stream, and autograd does not see it.
class Communicator {
 public:
  /// One rank alone.
  explicit Communicator(Device device = {}) : device_(device) {}

  /// Joins the other ranks of the launcher's job. Call it once.
  ///
  /// No call can be taken back once it waits for a rank that is gone. So if one takes longer than
  /// `timeout`, or NCCL loses a rank, the process says so and exits with status 1.
  static Communicator world(Device device = Job::from_environment().device(),
                            std::chrono::duration<double> timeout = std::chrono::minutes(10));

  int rank() const { return rank_; }
  int size() const { return size_; }
  Device device() const { return device_; }
  std::chrono::duration<double> timeout() const { return timeout_; }

  /// Replaces x with its sum over the ranks, and returns it.
  Tensor all_reduce(const Tensor& x) const;
  /// `in` has size() times the elements of `out`, which gets the sum of this rank's part.
  void reduce_scatter(const Tensor& out, const Tensor& in) const;
  /// `out` gets each rank's `in` in turn. `in` may be this rank's part of `out`.
  void all_gather(const Tensor& out, const Tensor& in) const;
  /// Replaces x with the root's, and returns it.
  Tensor broadcast(const Tensor& x, int root = 0) const;

 private:
  struct Connection;

  /// Checks a call in which `whole` has `parts` times the elements of `part`.
  void require_fit(const char* op, const Tensor& whole, const Tensor& part, int parts) const;

  Device device_;
  int rank_ = 0, size_ = 1;
  std::chrono::duration<double> timeout_{};
  std::shared_ptr<Connection> connection_;
};

}  // namespace fusel::dist
