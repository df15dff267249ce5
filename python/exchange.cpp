#include "exchange.h"

#include <vector>

namespace fusel::python {
namespace {

nb::object from_torch(const char* name) { return nb::module_::import_("torch").attr(name); }

/// Gives 0, or -1 with Python's error set, as DLPack's functions do.
template <class F>
int status_of(F f) {
  try {
    f();
    return 0;
  } catch (nb::python_error& error) {
    error.restore();
    return -1;
  }
}

/// The shape and the strides last until this thread's next call.
int borrow(PyObject* tensor, dl::dltensor* out) {
  return status_of([&] {
    const auto exported =
        nb::cast<nb::capsule>(from_torch("_C").attr("_to_dlpack")(nb::handle(tensor)));
    *out = *static_cast<dl::dltensor*>(exported.data());  // A DLManagedTensor starts with one.
    thread_local std::vector<std::int64_t> shape, strides;
    shape.assign(out->shape, out->shape + out->ndim);
    strides.assign(out->strides, out->strides + out->ndim);
    out->shape = shape.data();
    out->strides = strides.data();
  });
}

void release(ManagedTensor* made) {
  const nb::gil_scoped_acquire gil;
  Py_DECREF(static_cast<PyObject*>(made->context));
  delete made;
}

int allocate(dl::dltensor* prototype, ManagedTensor** out, void* /*context*/,
             void (* /*on_error*/)(void*, const char*, const char*)) {
  const nb::gil_scoped_acquire gil;
  const int status = status_of([&] {
    nb::object bytes = from_torch("empty")(
        prototype->shape[0], nb::arg("dtype") = from_torch("uint8"),
        nb::arg("device") = from_torch("device")("cuda", prototype->device.device_id));
    dl::dltensor memory = *prototype;
    memory.data = PyLong_AsVoidPtr(bytes.attr("data_ptr")().ptr());
    *out = new ManagedTensor{1, 0, bytes.release().ptr(), release, 0, memory};
  });
  PyErr_Clear();  // The caller raises its own OutOfMemory.
  return status;
}

int current_stream(int /*device_type*/, int index, void** out) {
  return status_of([&] {
    const nb::object stream = from_torch("cuda").attr("current_stream")(index).attr("cuda_stream");
    *out = PyLong_AsVoidPtr(stream.ptr());
  });
}

}  // namespace

const ExchangeApi exchange_through_python{1,       0,       nullptr, allocate,
                                          nullptr, nullptr, borrow,  current_stream};

}  // namespace fusel::python
