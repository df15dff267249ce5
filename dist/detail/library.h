#pragma once
// NCCL and Open MPI are loaded at run time, so that fusel starts without them.

#include <fusel/tensor/detail/fail.h>

#include <dlfcn.h>

namespace fusel::dist {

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
