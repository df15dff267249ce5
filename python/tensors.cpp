#include "tensors.h"

#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>
#include <fusel/tensor/memory.h>

#include "exchange.h"

#include <array>
#include <set>
#include <unordered_map>

namespace fusel::python {
namespace {

dl::dtype dlpack_dtype(DType dtype) {
  if (dtype == DType::boolean) return nb::dtype<bool>();
  using enum dl::dtype_code;
  const auto code = dtype == DType::bf16 ? Bfloat : is_floating(dtype) ? Float : Int;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

constexpr int dl_cpu = nb::device::cpu::value, dl_cuda = nb::device::cuda::value,
              dl_pinned = nb::device::cuda_host::value;

/// It is used under the GIL, and never destroyed, as Python is gone by then.
struct Torch {
  const ExchangeApi* api;
  nb::object tensor_type, empty_cpu, empty_cuda, enter_gpu, leave_gpu, out_of_memory;
  std::array<nb::object, dtype_table.size()> dtype;
  std::unordered_map<const char*, nb::object> literals;
  std::set<int> devices;  // These take their memory from PyTorch.
};
Torch& torch = *new Torch;

/// Gives fusel's allocator its workspaces. PyTorch allocates on its current stream, which is ours
/// too. The allocator's lock guards this class. Nobody who holds the GIL takes that lock for
/// a GPU, so the functions here may take the GIL.
class TorchAllocator : public Upstream {
 public:
  explicit TorchAllocator(Device device) : device_(device) {}

  void* allocate(std::size_t bytes, void* /*stream*/) override {
    auto size = static_cast<std::int64_t>(bytes);
    dl::dltensor prototype{
        .device{device_.is_cuda() ? dl_cuda : dl_cpu, std::max(device_.index(), 0)},
        .ndim = 1,
        .dtype{static_cast<std::uint8_t>(dl::dtype_code::UInt), 8, 1},
        .shape = &size};
    ManagedTensor* made = nullptr;
    if (torch.api->allocate(&prototype, &made, nullptr, [](void*, const char*, const char*) {}) !=
        0)
      return nullptr;
    return live_.emplace(made->tensor.data, made).first->first;
  }
  void release(void* data, std::size_t /*bytes*/) noexcept override {
    ManagedTensor* made = live_.extract(data).mapped();
    made->release(made);
  }
  std::unique_ptr<Fence> fence(void* /*stream*/) override {
    fail("record_stream: PyTorch's memory follows PyTorch's streams");
  }
  std::string name() const override { return to_string(device_); }

 private:
  Device device_;
  std::unordered_map<void*, ManagedTensor*> live_;
};

/// This is not done at import, which would start CUDA before the user has chosen GPUs or forked.
Device adopt(Device device) {
  if (!torch.devices.insert(device.index()).second) return device;
  allocator(device).set_caching(false);
  if (device.is_cpu() && torch.api == &exchange_through_python) return device;
  allocator(device).set_upstream(std::make_shared<TorchAllocator>(device));
  return device;
}

/// The deleter of a view's owner. It also says which view of the storage is the torch.Tensor.
struct Original {
  Shape shape, strides;

  void operator()(void* tensor) const {
    const nb::gil_scoped_acquire gil;
    Py_DECREF(static_cast<PyObject*>(tensor));
  }
};

[[noreturn]] void refuse_layout(nb::handle tensor, const char* op, const char* name) {
  PyErr_Clear();
  const auto text_of = [&](const char* key) {
    return std::string(nb::str(nb::handle(nb::getattr(tensor, key))).c_str());
  };
  fail("{}: {} must be dense, on the CPU or CUDA, and not batched by vmap; it is {} on {}", op,
       name, text_of("layout"), text_of("device"));
}

Tensor borrow(nb::handle tensor, const char* op, const char* name) {
  dl::dltensor x;
  if (torch.api->borrow(tensor.ptr(), &x) != 0) refuse_layout(tensor, op, name);
  const int place = x.device.device_type;
  if (place != dl_cpu && place != dl_pinned && place != dl_cuda) refuse_layout(tensor, op, name);
  const auto* known = std::ranges::find_if(
      dtype_table, [&](const DTypeTraits& d) { return x.dtype == dlpack_dtype(d.dtype); });
  if (known == dtype_table.end())
    fail("{}: {} has none of the dtypes f64, f32, bf16, f16, i64, i32, boolean", op, name);
  const Original original{{x.shape, x.shape + x.ndim}, {x.strides, x.strides + x.ndim}};
  if (x.data == nullptr && original.shape.numel() > 0)
    fail("{}: {} has no memory of its own, so it cannot be read", op, name);
  return from_blob(
      static_cast<std::byte*>(x.data) + x.byte_offset, original.shape, known->dtype,
      {.device = adopt(place == dl_cuda ? Device::cuda(x.device.device_id) : Device::cpu()),
       .strides = original.strides,
       .owner = {static_cast<void*>(tensor.inc_ref().ptr()), original}});
}

Stream torch_stream(Device device) {
  void* stream = nullptr;
  if (device.is_cuda() && torch.api->current_stream(dl_cuda, device.index(), &stream) != 0)
    throw nb::python_error();
  return {device, stream};
}

nb::object as_tuple(const Shape& shape) {
  nb::object numbers = nb::steal(PyTuple_New(shape.size()));
  for (int i = 0; const std::int64_t number : shape)
    PyTuple_SetItem(numbers.ptr(), i++, nb::int_(number).release().ptr());
  return numbers;
}

}  // namespace

void connect(const nb::module_& module) {
  torch.tensor_type = module.attr("Tensor");
  const nb::object guards = module.attr("_C").attr("_dynamo").attr("guards");
  torch.empty_cpu = guards.attr("_empty_strided_cpu");
  torch.empty_cuda = guards.attr("_empty_strided_cuda");
  torch.enter_gpu = module.attr("cuda").attr("_exchange_device");
  torch.leave_gpu = module.attr("cuda").attr("_maybe_exchange_device");
  torch.out_of_memory = module.attr("OutOfMemoryError");
  for (const DTypeTraits& d : dtype_table)
    torch.dtype[static_cast<int>(d.dtype)] = module.attr(d.torch_name);
  const nb::object published =
      nb::getattr(torch.tensor_type, "__dlpack_c_exchange_api__", nb::none());
  torch.api = nb::isinstance<nb::capsule>(published)
                  ? static_cast<const ExchangeApi*>(nb::cast<nb::capsule>(published).data())
                  : &exchange_through_python;
  if (torch.api->major != 1)
    fail("this PyTorch has DLPack {}, and fusel needs 1", torch.api->major);
}

nb::handle interned(const char* literal) {
  nb::object& text = torch.literals[literal];
  if (!text) text = nb::steal(PyUnicode_InternFromString(literal));
  return text;
}

Tensor view_of(nb::handle tensor, const char* op, const char* name) {
  if (tensor.is_none()) return {};
  if (!tensor.type().is(torch.tensor_type)) {
    if (!nb::isinstance(tensor, torch.tensor_type))
      fail("{}: {} must be a Tensor, but is {}", op, name, nb::inst_name(tensor).c_str());
    if (nb::hasattr(tensor, "placements")) {
      fail(
          "{}: {} is a DTensor, and a plain tensor is needed. Under FSDP, call the loss inside "
          "forward(), where the weight is whole. Otherwise pass "
          "full_tensor(grad_placements=[...]), with Partial(\"avg\") for each mesh dimension whose "
          "ranks have different rows, as in "
          "FSDP, and Replicate() for each whose ranks have the same, as in tensor parallelism",
          op, name);
    }
  }
  return borrow(tensor.attr(interned("is_neg"))().is(Py_True) ? tensor.attr("resolve_neg")()
                                                              : nb::borrow(tensor),
                op, name);
}

OnDevice::OnDevice(Device device)
    : stream_(torch_stream(device)),
      before_(device.is_cuda() ? torch.enter_gpu(device.index()) : nb::object()) {
  if (before_ && nb::cast<int>(before_) == device.index()) before_.reset();
}

OnDevice::~OnDevice() {
  if (before_)
    Py_XDECREF(PyObject_CallFunctionObjArgs(torch.leave_gpu.ptr(), before_.ptr(), nullptr));
}

// These are the calls that Inductor's code makes. torch.empty() takes several times as long, and a
// loss asks for six tensors.
Tensor torch_empty(const Shape& shape, DType dtype, Device device) {
  const nb::gil_scoped_acquire gil;
  try {
    return borrow((device.is_cuda() ? torch.empty_cuda : torch.empty_cpu)(
                      as_tuple(shape), as_tuple(contiguous_strides(shape)),
                      torch.dtype[static_cast<int>(dtype)]),
                  "empty", "the result");
  } catch (const nb::python_error& error) {
    if (!error.matches(torch.out_of_memory)) throw;
    fail<OutOfMemory>("{} is out of memory: asked for {}", device,
                      format_bytes(shape.numel() * size_of(dtype)));
  }
}

Tensor exported(const Tensor& x) {
  if (!x.defined()) return x;
  const auto* original = std::get_deleter<Original>(impl(x).storage->owner);
  if (original != nullptr && x.shape() == original->shape && x.strides() == original->strides)
    return x;
  return torch_empty(x.shape(), x.dtype(), x.device()).copy_(x.detach());
}

nb::list to_torch(const std::vector<Tensor>& tensors) {
  nb::list all;
  for (const Tensor& x : tensors)
    all.append(
        nb::handle(x.defined() ? static_cast<PyObject*>(impl(x).storage->owner.get()) : Py_None));
  return all;
}

}  // namespace fusel::python
