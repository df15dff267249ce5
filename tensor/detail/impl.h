#pragma once
// What a Tensor handle points to, and the operations on it that autograd does not see.

#include <fusel/tensor/tensor.h>

#include <atomic>
#include <cstddef>

namespace fusel {

struct Node;

/// Memory that the views of one tensor share.
struct Storage {
  /// From the device's allocator, on the current stream.
  Storage(std::size_t bytes, Device device);
  /// Someone else's memory, which `owner` keeps alive.
  Storage(void* data, std::size_t bytes, Device device, std::shared_ptr<void> owner);
  ~Storage();
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  std::byte* data;
  std::size_t bytes;
  Device device;
  std::shared_ptr<void> owner;
  bool borrowed;
  bool surrendered = false;                // see take_storage()
  std::atomic<std::uint64_t> version = 0;  // counts the writes in place
};

struct TensorImpl {
  std::shared_ptr<Storage> storage;
  Shape shape, strides;
  std::int64_t offset;  // in elements
  DType dtype;

  bool requires_grad = false;
  std::shared_ptr<Node> node{};  // the op that made this tensor; null for a leaf
  Tensor grad{};

  static Tensor make(TensorImpl impl);
  /// Throws if the tensor is undefined.
  static const std::shared_ptr<TensorImpl>& of(const Tensor& tensor);
};

inline TensorImpl& impl(const Tensor& tensor) { return *TensorImpl::of(tensor); }

/// Another view of x's storage, starting `offset` elements after x, with no history.
Tensor alias(const Tensor& x, const Shape& shape, const Shape& strides, std::int64_t offset = 0);

/// Whether x is contiguous and covers all of its storage.
bool spans_storage(const Tensor& x);

/// Whether nobody else can see x's elements, so that they may be overwritten or adopted.
bool is_exclusive(const Tensor& x);

/// Moves x's memory to the result. Reading x, or any view of it, throws from then on.
Tensor take_storage(const Tensor& x);

/// A contiguous copy with no history.
Tensor copy_of(const Tensor& x, DType dtype, Device device);
inline Tensor copy_of(const Tensor& x) { return copy_of(x, x.dtype(), x.device()); }

/// x itself if it is contiguous, else copy_of(x).
inline Tensor packed(const Tensor& x) { return x.is_contiguous() ? x : copy_of(x); }

/// NoGrad's flag. It lives here because writes in place must look at it.
bool& grad_mode();

}  // namespace fusel
