#include "memory.h"

#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>
#include <fusel/tensor/memory.h>

#include <nanobind/stl/vector.h>

#include <set>
#include <unordered_map>

namespace fusel::python {
namespace {

/// Under the GIL. Never destroyed, as Python is gone by then.
struct TorchAllocator {
  nb::callable allocate;
  std::unordered_map<const void*, nb::object> storages;  // by address
  std::set<int> gpus;                                    // that take from it; -1 is the CPU
};
TorchAllocator& torch_allocator = *new TorchAllocator;

/// PyTorch allocates on its current stream, which is also ours.
class TorchMemory : public Upstream {
 public:
  explicit TorchMemory(Device device) : device_(device) {}

  void* allocate(std::size_t bytes, void* /*stream*/) override {
    const nb::gil_scoped_acquire gil;
    const nb::object storage = torch_allocator.allocate(bytes, device_.index());
    if (storage.is_none()) return nullptr;
    void* data = PyLong_AsVoidPtr(storage.attr("data_ptr")().ptr());
    torch_allocator.storages[data] = storage;
    return data;
  }
  void release(void* data, std::size_t /*bytes*/) noexcept override {
    const nb::gil_scoped_acquire gil;
    torch_allocator.storages.extract(data);  // dropped only once the map is whole again
  }
  std::unique_ptr<Fence> fence(void* /*stream*/) override {
    fail("record_stream: PyTorch's memory follows PyTorch's streams");
  }
  std::string name() const override { return to_string(device_); }

 private:
  Device device_;
};

/// Not done at import, which would start CUDA before the user has chosen GPUs or forked.
Device borrowing(Device device) {
  if (torch_allocator.gpus.insert(device.index()).second) {
    allocator(device).set_caching(false);
    allocator(device).set_upstream(std::make_shared<TorchMemory>(device));
  }
  return device;
}

std::optional<DType> dtype_of(nb::dlpack::dtype given) {
  using Code = nb::dlpack::dtype_code;
  for (const auto& [code, dtype] : {std::pair{Code::Float, DType::f64},
                                    {Code::Float, DType::f32},
                                    {Code::Bfloat, DType::bf16},
                                    {Code::Float, DType::f16},
                                    {Code::Int, DType::i64},
                                    {Code::Int, DType::i32},
                                    {Code::Bool, DType::boolean}}) {
    if (given.code == static_cast<int>(code) && given.bits == 8 * size_of(dtype)) return dtype;
  }
  return {};
}

}  // namespace

void take_memory_from(const nb::callable& allocate) { torch_allocator.allocate = allocate; }

Tensor view_of(const std::shared_ptr<Array>& array, const char* op, const char* name) {
  const std::optional<DType> dtype = dtype_of(array->dtype());
  if (!dtype)
    fail("{}: {} has none of the dtypes f64, f32, bf16, f16, i64, i32, boolean", op, name);
  const auto entries = [&](const std::int64_t* first) {
    return Shape(first, first + array->ndim());
  };
  const bool gpu = array->device_type() == nb::device::cuda::value;
  if (!gpu && array->device_type() != nb::device::cpu::value) {
    fail("{}: {} is neither on the CPU nor on a CUDA GPU", op, name);
  }
  if (array->data() == nullptr && array->size() > 0) {
    fail("{}: {} has no memory of its own; if it is a DTensor, pass its full_tensor()", op, name);
  }
  return from_blob(const_cast<void*>(array->data()), entries(array->shape_ptr()), *dtype,
                   {borrowing(gpu ? Device::cuda(array->device_id()) : Device::cpu()),
                    entries(array->stride_ptr()), array});
}

nb::object describe(const Tensor& x) {
  if (!x.defined()) return nb::none();
  if (!x.is_contiguous()) fail("describe: shape {} has strides {}", x.shape(), x.strides());
  const auto own = torch_allocator.storages.find(impl(x).storage->data);
  return nb::make_tuple(own != torch_allocator.storages.end() ? own->second : nb::none(),
                        to_string(x.dtype()).c_str(), impl(x).offset,
                        std::vector(x.shape().begin(), x.shape().end()));
}

}  // namespace fusel::python
