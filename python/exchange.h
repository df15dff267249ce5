#pragma once
// The C functions that DLPack 1.3 has PyTorch publish. Tensors, memory and streams pass through
// them, so this module is not linked against PyTorch.

#include <nanobind/ndarray.h>

namespace fusel::python {

namespace nb = nanobind;
namespace dl = nb::dlpack;

// These two have the layouts of DLManagedTensorVersioned and DLPackExchangeAPI, which the dlpack.h
// of Debian 12 and Ubuntu 24.04 does not have yet.
struct ManagedTensor {
  std::uint32_t major, minor;
  void* context;
  void (*release)(ManagedTensor*);
  std::uint64_t flags;
  dl::dltensor tensor;
};

struct ExchangeApi {
  std::uint32_t major, minor;
  const void* older;
  int (*allocate)(dl::dltensor* prototype, ManagedTensor** out, void* context,
                  void (*on_error)(void* context, const char* kind, const char* message));
  const void *managed_from_python, *managed_to_python;
  int (*borrow)(PyObject* tensor, dl::dltensor* out);
  int (*current_stream)(int device_type, int index, void** out);
};

/// The same functions for a PyTorch that publishes none, written as calls into Python. Its
/// allocate() gives only bytes on a GPU, and takes the GIL.
extern const ExchangeApi exchange_through_python;

}  // namespace fusel::python
