#pragma once
// What a Tensor handle points to, and the operations on it that autograd does not see.

#include <fusel/tensor/tensor.h>

#include <atomic>
#include <cstddef>

namespace fusel {

struct LeafState;
struct Node;

/// What a tensor knows of the module that registered it. With this, a parameter that the user has
/// replaced is noticed, and not trained or saved in vain.
struct ParameterLink {
  std::string name;
  const Tensor* member = nullptr;  // This is null if the module cannot see its own handle.
  bool replaced = false;           // The module has since taken another tensor from that member.
  std::atomic<bool> handle_reassigned = false;
};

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
  int output = 0;                // Which of its op's outputs this tensor is.
  std::shared_ptr<Node> node{};  // The op that made this tensor, or null for a leaf.
  Tensor grad{};
  std::shared_ptr<LeafState> leaf{};
  std::shared_ptr<ParameterLink> parameter{};

  static Tensor make(TensorImpl impl);
  /// Throws if the tensor is undefined.
  static const std::shared_ptr<TensorImpl>& of(const Tensor& tensor);
};

inline TensorImpl& impl(const Tensor& tensor) { return *TensorImpl::of(tensor); }

inline bool is_same(const Tensor& a, const Tensor& b) {
  return a.defined() && b.defined() && &impl(a) == &impl(b);
}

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
