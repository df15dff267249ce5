// Open MPI, whose handles are the addresses of objects that it exports. It ends the job by itself
// when a call fails.

#include <fusel/dist/detail/backend.h>
#include <fusel/dist/detail/library.h>
#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>

#include <cstdlib>

namespace fusel::dist {
namespace {

// NOLINTNEXTLINE(performance-no-int-to-ptr): This is MPI_IN_PLACE.
void* const in_place = reinterpret_cast<void*>(1);
constexpr int thread_serialized = 2;

int mpi_count(const Tensor& x) {
  if (x.numel() > INT32_MAX) fail("MPI takes under 2^31 elements a call, not {}", x.numel());
  return static_cast<int>(x.numel());
}

/// MPI has no 16-bit floats. They are moved as integers, and summed in f32.
void* mpi_type(const Tensor& x) {
  if (size_of(x.dtype()) >= 4 && is_floating(x.dtype()))
    return symbol(x.dtype() == DType::f32 ? "ompi_mpi_float" : "ompi_mpi_double");
  return symbol(fmt::format("ompi_mpi_int{}_t", 8 * size_of(x.dtype())).c_str());
}

Tensor summable(const Tensor& x) {
  return size_of(x.dtype()) == 2 ? copy_of(x, DType::f32, x.device()) : x;
}

class Mpi : public Backend {
 public:
  explicit Mpi(const Job& job) {
    if (job.launcher == Launcher::torchrun) {
      const runtime::Inventory& found = runtime::inventory();
      fail("ranks on the CPU need mpirun, as torchrun cannot connect them{}",
           found.gpus.empty() ? "; no GPU is used, as " + found.why_none : "");
    }
    load_library(mpi_file, "install Open MPI, as in: apt-get install openmpi-bin");
    if (answer_of("MPI_Finalized") != 0)
      fail("MPI has ended; call Communicator::world() only once");
    started_here_ = answer_of("MPI_Initialized") == 0;
    // Its TCP transport listens on every interface, though local ranks only use shared memory.
    if (job.is_local) setenv("OMPI_MCA_btl", "self,vader", 0);
    int provided = 0, size = 0;
    if (started_here_) call("MPI_Init_thread", nullptr, nullptr, thread_serialized, &provided);
    world_ = symbol("ompi_mpi_comm_world");
    call("MPI_Comm_size", world_, &size);
    if (size != job.size)
      fail("MPI has {} ranks, but the launcher {}; srun needs --mpi=pmix", size, job.size);
  }

  void all_reduce(const Tensor& x) override {
    const Tensor sum = summable(x);
    call("MPI_Allreduce", in_place, sum.data_ptr(), mpi_count(x), mpi_type(sum),
         symbol("ompi_mpi_op_sum"), world_);
    if (!is_same(sum, x)) x.copy_(sum);
  }

  void reduce_scatter(const Tensor& out, const Tensor& in) override {
    const Tensor terms = summable(in), sum = empty(out.shape(), terms.dtype());
    // Open MPI 4 sends all of MPI_Reduce_scatter_block through rank 0, which is more traffic.
    const std::vector<int> counts(mpi_count(in) / out.numel(), mpi_count(out));
    call("MPI_Reduce_scatter", terms.data_ptr(), sum.data_ptr(), counts.data(), mpi_type(sum),
         symbol("ompi_mpi_op_sum"), world_);
    out.copy_(sum);
  }

  void all_gather(const Tensor& out, const Tensor& own) override {
    call("MPI_Allgather", in_place, 0, mpi_type(out), out.data_ptr(), mpi_count(own), mpi_type(out),
         world_);
  }

  void broadcast(const Tensor& x, int root) override {
    call("MPI_Bcast", x.data_ptr(), mpi_count(x), mpi_type(x), root, world_);
  }

  /// mpirun ends all ranks when one exits without this.
  void close(bool orderly) override {
    if (orderly && started_here_) call("MPI_Finalize");
  }

 private:
  static int answer_of(const char* question) {
    int answer = 0;
    call(question, &answer);
    return answer;
  }

  void* world_ = nullptr;
  bool started_here_ = false;
};

}  // namespace

std::unique_ptr<Backend> connect_mpi(const Job& job) { return std::make_unique<Mpi>(job); }

}  // namespace fusel::dist
