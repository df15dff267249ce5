#include <fusel/dist/detail/backend.h>
#include <fusel/dist/detail/library.h>
#include <fusel/tensor/backend/cuda/api.h>
#include <fusel/tensor/factories.h>

#include <array>
#include <cmath>
#include <cstdlib>

namespace fusel::dist {
namespace {

struct UniqueId {
  std::array<std::int64_t, 16> words;
};

constexpr int nccl_sum = 0, nccl_in_progress = 7;

/// The values of ncclDataType_t.
int nccl_type(const Tensor& x) {
  switch (x.dtype()) {
    case DType::boolean: return 1;
    case DType::i32: return 2;
    case DType::i64: return 4;
    case DType::f16: return 6;
    case DType::f32: return 7;
    case DType::f64: return 8;
    case DType::bf16: return 9;
  }
  fail("NCCL has no type for {}", x.dtype());
}

std::size_t nccl_count(const Tensor& x) { return x.numel(); }

class Nccl : public Backend {
 public:
  Nccl(const Job& job, Device device, double timeout_seconds) : device_(device) {
    load_library(nccl_file, "put NCCL on the loader's path; NVIDIA's wheel nvidia-nccl has it");
    const runtime::DeviceScope scope(device);
    // With NCCL_COMM_ID every rank finds the same id by itself, and rank 0 listens there.
    const std::string address = rendezvous(job);
    if (stays_on_loopback(job)) setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    if (!address.empty()) setenv("NCCL_COMM_ID", address.c_str(), 1);
    // Rank 0 may start late. Try n sleeps n tenths of a second, and the default gives up in a
    // minute.
    const auto tries = static_cast<int>(std::sqrt(20 * timeout_seconds)) + 1;
    setenv("NCCL_SOCKET_RETRY_CNT", std::to_string(tries).c_str(), 0);
    UniqueId id{};
    if (!address.empty() || job.rank == 0) checked("ncclGetUniqueId", &id);
    if (address.empty()) {
      mpi_ = connect_mpi(job);
      mpi_->broadcast(from_blob(id.words.data(), {std::ssize(id.words)}, DType::i64), 0);
    }
    if (const int status = call("ncclCommInitRank", &communicator_, job.size, id, job.rank)) {
      fail("the ranks could not meet{}: {}; NCCL_COMM_ID=host:port chooses the place",
           address.empty() ? "" : " at " + address, describe(status));
    }
  }

  void all_reduce(const Tensor& x) override {
    queue("ncclAllReduce", x.data_ptr(), x.data_ptr(), nccl_count(x), nccl_type(x), nccl_sum);
  }

  void reduce_scatter(const Tensor& out, const Tensor& in) override {
    queue("ncclReduceScatter", in.data_ptr(), out.data_ptr(), nccl_count(out), nccl_type(out),
          nccl_sum);
  }

  void all_gather(const Tensor& out, const Tensor& own) override {
    queue("ncclAllGather", own.data_ptr(), out.data_ptr(), nccl_count(own), nccl_type(out));
  }

  void broadcast(const Tensor& x, int root) override {
    queue("ncclBroadcast", x.data_ptr(), x.data_ptr(), nccl_count(x), nccl_type(x), root);
  }

  std::string failure() override {
    int status = 0;
    call("ncclCommGetAsyncError", communicator_, &status);
    return status == 0 || status == nccl_in_progress ? "" : describe(status);
  }

  void close(bool orderly) override {
    const runtime::DeviceScope scope(device_);  // NCCL would otherwise make a context on GPU 0.
    call(orderly ? "ncclCommDestroy" : "ncclCommAbort", communicator_);
    if (mpi_) mpi_->close(orderly);
  }

 private:
  std::string describe(int status) const {
    return fmt::format("NCCL: {}: {}", call<const char*>("ncclGetErrorString", status),
                       call<const char*>("ncclGetLastError", communicator_));
  }

  template <class... Args>
  void checked(const char* name, Args... args) const {
    if (const int status = call(name, args...); status != 0) fail("{}: {}", name, describe(status));
  }

  template <class... Args>
  void queue(const char* name, Args... args) const {
    const runtime::DeviceScope scope(device_);
    checked(name, args..., communicator_, current_stream(device_).handle());
  }

  Device device_;
  void* communicator_ = nullptr;
  std::unique_ptr<Backend> mpi_;
};

}  // namespace

std::unique_ptr<Backend> connect_nccl(const Job& job, Device device, double timeout_seconds) {
  return std::make_unique<Nccl>(job, device, timeout_seconds);
}

}  // namespace fusel::dist
