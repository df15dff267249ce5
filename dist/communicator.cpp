#include <fusel/dist/communicator.h>
#include <fusel/dist/detail/backend.h>
#include <fusel/dist/detail/watchdog.h>
#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>

#include <cstdio>

namespace fusel::dist {
namespace {

Tensor flat(const Tensor& x) { return alias(x, {x.numel()}, {1}); }

void require_summable(const char* op, const Tensor& x) {
  if (x.dtype() == DType::boolean) fail("{}: a boolean tensor cannot be summed", op);
}

void copy_elements(const Tensor& out, const Tensor& in) {
  if (out.data_ptr() != in.data_ptr()) flat(out).copy_(flat(in));
}

std::unique_ptr<Backend> connect(const Job& job, Device device, double timeout_seconds) {
  if constexpr (runtime::built_with_cuda) {
    if (device.is_cuda()) return connect_nccl(job, device, timeout_seconds);
  }
  return connect_mpi(job);
}

}  // namespace

struct Communicator::Connection {
  Connection(const Job& job, Device device, std::chrono::duration<double> timeout)
      : watchdog(job.rank, device, timeout) {
    watchdog.watch("the start", [&] { backend = connect(job, device, timeout.count()); });
    watchdog.poll([this] { return backend->failure(); });
  }

  ~Connection() {
    watchdog.poll({});
    // After an exception the other ranks may be anywhere, so this one must not wait for them.
    try {
      watchdog.watch_host("the end", [&] { backend->close(std::uncaught_exceptions() == 0); });
    } catch (const Error& error) {
      std::fprintf(stderr, "fusel: the ranks' connection was not closed: %s\n", error.what());
    }
  }

  template <class Work>
  void run(const char* op, const Tensor& out, Work work) {
    ++impl(out).storage->version;
    if (out.numel() > 0) watchdog.watch(op, [&] { work(*backend); });
  }

  std::unique_ptr<Backend> backend;
  Watchdog watchdog;
};

Communicator Communicator::world(Device device, std::chrono::duration<double> timeout) {
  if (!(timeout.count() > 0)) fail("Communicator: the timeout cannot be {} s", timeout.count());
  const Job job = Job::from_environment();
  Communicator world(device);
  world.rank_ = job.rank;
  world.size_ = job.size;
  world.timeout_ = timeout;
  if (job.size > 1) world.connection_ = std::make_shared<Connection>(job, device, timeout);
  return world;
}

void Communicator::require_fit(const char* op, const Tensor& whole, const Tensor& part,
                               int parts) const {
  for (const Tensor& x : {whole, part}) {
    require_defined(op, x, "a tensor");
    if (x.device() != device_ || !x.is_contiguous())
      fail("{}: a tensor must be contiguous and on {}, but has strides {} on {}", op, device_,
           x.strides(), x.device());
  }
  require_alike(op, whole, "one tensor", part, "the other");
  if (whole.numel() != parts * part.numel()) {
    fail("{}: {} ranks with {} elements each do not make {}", op, parts, part.numel(),
         whole.numel());
  }
}

Tensor Communicator::all_reduce(const Tensor& x) const {
  require_fit("all_reduce", x, x, 1);
  require_summable("all_reduce", x);
  if (connection_) connection_->run("all_reduce", x, [&](Backend& b) { b.all_reduce(flat(x)); });
  return x;
}

void Communicator::reduce_scatter(const Tensor& out, const Tensor& in) const {
  require_fit("reduce_scatter", in, out, size_);
  require_summable("reduce_scatter", in);
  if (!connection_) return copy_elements(out, in);
  connection_->run("reduce_scatter", out,
                   [&](Backend& b) { b.reduce_scatter(flat(out), flat(in)); });
}

void Communicator::all_gather(const Tensor& out, const Tensor& in) const {
  require_fit("all_gather", out, in, size_);
  if (in.numel() == 0) return;
  const Tensor own = alias(out, {in.numel()}, {1}, rank_ * in.numel());
  copy_elements(own, in);
  if (connection_) connection_->run("all_gather", out, [&](Backend& b) { b.all_gather(out, own); });
}

Tensor Communicator::broadcast(const Tensor& x, int root) const {
  require_fit("broadcast", x, x, 1);
  if (root < 0 || root >= size_) fail("broadcast: there is no rank {} among {}", root, size_);
  if (connection_) connection_->run("broadcast", x, [&](Backend& b) { b.broadcast(x, root); });
  return x;
}

}  // namespace fusel::dist
