// Open MPI. It ends the job by itself when a call fails.

#include <fusel/dist/detail/backend.h>
#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>

#include <cstdlib>

#define OMPI_SKIP_MPICXX
#if __has_include(<mpi.h>)
#include <mpi.h>
#endif

namespace fusel::dist {

#ifdef OPEN_MPI
// Handles such as MPI_SUM are the addresses of objects in the library, which is not linked.
#undef OMPI_PREDEFINED_GLOBAL
#define OMPI_PREDEFINED_GLOBAL(type, global) static_cast<type>(symbol(#global))

namespace {

int mpi_count(const Tensor& x) {
  if (x.numel() > INT32_MAX) fail("MPI takes under 2^31 elements a call, not {}", x.numel());
  return static_cast<int>(x.numel());
}

/// MPI has no 16-bit floats. They are moved as integers, and summed in f32.
MPI_Datatype mpi_type(const Tensor& x) {
  switch (size_of(x.dtype())) {
    case 8: return is_floating(x.dtype()) ? MPI_DOUBLE : MPI_INT64_T;
    case 4: return is_floating(x.dtype()) ? MPI_FLOAT : MPI_INT32_T;
    case 2: return MPI_INT16_T;
    default: return MPI_INT8_T;
  }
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
    int ended = 0;
    FUSEL_LOADED(MPI_Finalized)(&ended);
    if (ended != 0) fail("MPI has ended; call Communicator::world() only once");
    FUSEL_LOADED(MPI_Initialized)(&was_running_);
    // Its TCP transport listens on every interface, though local ranks only use shared memory.
    if (job.is_local) setenv("OMPI_MCA_btl", "self,vader", 0);
    int provided = 0, size = 0;
    if (was_running_ == 0)
      FUSEL_LOADED(MPI_Init_thread)(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
    FUSEL_LOADED(MPI_Comm_size)(MPI_COMM_WORLD, &size);
    if (size != job.size)
      fail("MPI has {} ranks, but the launcher {}; srun needs --mpi=pmix", size, job.size);
  }

  void all_reduce(const Tensor& x) override {
    const Tensor sum = summable(x);
    FUSEL_LOADED(MPI_Allreduce)(MPI_IN_PLACE, sum.data_ptr(), mpi_count(x), mpi_type(sum), MPI_SUM,
                                MPI_COMM_WORLD);
    if (!is_same(sum, x)) x.copy_(sum);
  }

  void reduce_scatter(const Tensor& out, const Tensor& in) override {
    const Tensor terms = summable(in), sum = empty(out.shape(), terms.dtype());
    // Open MPI 4 sends all of MPI_Reduce_scatter_block through rank 0, which is more traffic.
    const std::vector<int> counts(mpi_count(in) / out.numel(), mpi_count(out));
    FUSEL_LOADED(MPI_Reduce_scatter)(terms.data_ptr(), sum.data_ptr(), counts.data(), mpi_type(sum),
                                     MPI_SUM, MPI_COMM_WORLD);
    out.copy_(sum);
  }

  void all_gather(const Tensor& out, const Tensor& part) override {
    FUSEL_LOADED(MPI_Allgather)(MPI_IN_PLACE, 0, mpi_type(out), out.data_ptr(), mpi_count(part),
                                mpi_type(out), MPI_COMM_WORLD);
  }

  void broadcast(const Tensor& x, int root) override {
    FUSEL_LOADED(MPI_Bcast)(x.data_ptr(), mpi_count(x), mpi_type(x), root, MPI_COMM_WORLD);
  }

  /// mpirun ends all ranks when one exits without this.
  void close(bool orderly) override {
    if (orderly && was_running_ == 0) FUSEL_LOADED(MPI_Finalize)();
  }

 private:
  int was_running_ = 0;
};

}  // namespace

std::unique_ptr<Backend> connect_mpi(const Job& job) { return std::make_unique<Mpi>(job); }
#else
std::unique_ptr<Backend> connect_mpi(const Job& /*job*/) {
  fail("this fusel was built without Open MPI's mpi.h; install libopenmpi-dev and build again");
}
#endif

}  // namespace fusel::dist
