#pragma once

#include <fusel/dist/job.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/tensor.h>

#include <dlfcn.h>

namespace fusel::dist {

/// A library of collectives. Its tensors are checked already, and none is empty.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual void all_reduce(const Tensor& x) = 0;
  virtual void reduce_scatter(const Tensor& out, const Tensor& in) = 0;
  /// `part` is this rank's share of `out`.
  virtual void all_gather(const Tensor& out, const Tensor& part) = 0;
  virtual void broadcast(const Tensor& x, int root) = 0;

  /// What has gone wrong in the background, or nothing. Another thread calls this.
  virtual std::string failure() { return {}; }
  /// It waits for the other ranks only if it is `orderly`.
  virtual void close(bool orderly) = 0;
};

std::unique_ptr<Backend> connect_mpi(const Job& job);
/// Only a build with CUDA defines this.
std::unique_ptr<Backend> connect_nccl(const Job& job, Device device, double timeout_seconds);

/// Whether NCCL is kept off the network, which it would trust: all ranks are on this machine, and
/// the user has chosen no address or interface.
bool stays_on_loopback(const Job& job);
/// The "host:port" at which NCCL's ranks meet. It is empty if MPI is to tell them.
std::string rendezvous(const Job& job);

// Both libraries are loaded at run time, so that fusel starts without them.
inline constexpr const char *nccl_file = "libnccl.so.2", *mpi_file = "libmpi.so.40";

inline void load_library(const char* file, const char* remedy) {
  if (dlopen(file, RTLD_NOW | RTLD_GLOBAL) == nullptr) fail("{}; {}", dlerror(), remedy);
}

/// A program that links the library itself may hold the one true copy of an object of it.
inline void* symbol(const char* name) {
  void* found = dlsym(RTLD_DEFAULT, name);
  if (found == nullptr) fail("{} is missing, so its library is too old", name);
  return found;
}

/// A function of a loaded library, with the type that its header gives it.
#define FUSEL_LOADED(function) reinterpret_cast<decltype(&(function))>(symbol(#function))

}  // namespace fusel::dist
