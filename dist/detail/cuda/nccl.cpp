#include <fusel/dist/detail/backend.h>
#include <fusel/tensor/backend/cuda/api.h>
#include <fusel/tensor/factories.h>

#include <cmath>
#include <cstdlib>

#if __has_include(<nccl.h>)
#include <nccl.h>
#endif

namespace fusel::dist {

#ifdef NCCL_MAJOR
namespace {

ncclDataType_t nccl_type(const Tensor& x) {
  constexpr std::array by_dtype{ncclFloat64, ncclFloat32, ncclBfloat16, ncclFloat16,
                                ncclInt64,   ncclInt32,   ncclUint8};
  static_assert(by_dtype.size() == dtype_table.size());
  return by_dtype.at(static_cast<std::size_t>(x.dtype()));
}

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
    alignas(std::int64_t) ncclUniqueId id{};
    if (!address.empty() || job.rank == 0) check(FUSEL_LOADED(ncclGetUniqueId)(&id));
    if (address.empty()) {
      mpi_ = connect_mpi(job);
      mpi_->broadcast(from_blob(&id, {sizeof id / 8}, DType::i64), 0);
    }
    if (const auto status =
            FUSEL_LOADED(ncclCommInitRank)(&communicator_, job.size, id, job.rank)) {
      fail("the ranks could not meet{}: {}; NCCL_COMM_ID=host:port chooses the place",
           address.empty() ? "" : " at " + address, describe(status));
    }
  }

  void all_reduce(const Tensor& x) override {
    queue(FUSEL_LOADED(ncclAllReduce), x.data_ptr(), x.data_ptr(), x.numel(), nccl_type(x),
          ncclSum);
  }

  void reduce_scatter(const Tensor& out, const Tensor& in) override {
    queue(FUSEL_LOADED(ncclReduceScatter), in.data_ptr(), out.data_ptr(), out.numel(),
          nccl_type(out), ncclSum);
  }

  void all_gather(const Tensor& out, const Tensor& part) override {
    queue(FUSEL_LOADED(ncclAllGather), part.data_ptr(), out.data_ptr(), part.numel(),
          nccl_type(out));
  }

  void broadcast(const Tensor& x, int root) override {
    queue(FUSEL_LOADED(ncclBroadcast), x.data_ptr(), x.data_ptr(), x.numel(), nccl_type(x), root);
  }

  std::string failure() override {
    ncclResult_t status = ncclSuccess;
    FUSEL_LOADED(ncclCommGetAsyncError)(communicator_, &status);
    return status == ncclSuccess || status == ncclInProgress ? "" : describe(status);
  }

  void close(bool orderly) override {
    const runtime::DeviceScope scope(device_);  // NCCL would otherwise make a context on GPU 0.
    (orderly ? FUSEL_LOADED(ncclCommDestroy) : FUSEL_LOADED(ncclCommAbort))(communicator_);
    if (mpi_) mpi_->close(orderly);
  }

 private:
  std::string describe(ncclResult_t status) const {
    return fmt::format("NCCL: {}: {}", FUSEL_LOADED(ncclGetErrorString)(status),
                       FUSEL_LOADED(ncclGetLastError)(communicator_));
  }

  void check(ncclResult_t status) const {
    if (status != ncclSuccess) fail("{}", describe(status));
  }

  void queue(auto collective, auto... args) const {
    const runtime::DeviceScope scope(device_);
    check(collective(args..., communicator_, runtime::handle(current_stream(device_))));
  }

  Device device_;
  ncclComm_t communicator_ = nullptr;
  std::unique_ptr<Backend> mpi_;
};

}  // namespace

std::unique_ptr<Backend> connect_nccl(const Job& job, Device device, double timeout_seconds) {
  return std::make_unique<Nccl>(job, device, timeout_seconds);
}
#else
std::unique_ptr<Backend> connect_nccl(const Job&, Device, double) {
  fail("this fusel was built without NCCL's nccl.h; install libnccl-dev and build it afresh");
}
#endif

}  // namespace fusel::dist
