#pragma once
// CUDA graphs, which launch a few hundred small kernels for the host's price of one.

#include <fusel/tensor/stream.h>

#include <functional>
#include <map>

namespace fusel {

/// Graphs that run one after another, and so share the memory of their temporaries.
class Graphs {
 public:
  explicit Graphs(Device device);
  ~Graphs();
  Graphs(const Graphs&) = delete;
  Graphs& operator=(const Graphs&) = delete;

  /// Calls `work`. On a GPU its kernels are captured, and are replayed for later calls with this
  /// key. So it must not wait for the device or copy from the host, and whatever it reads or leaves
  /// must be in tensors that outlive the graph.
  void run(std::int64_t key, const std::function<void()>& work);
  void clear() { captured_.clear(); }

 private:
  Stream stream_;  // Nothing else allocates in it, so its cached memory is the graphs' pool.
  std::map<std::int64_t, std::shared_ptr<void>> captured_;
};

}  // namespace fusel
