#pragma once

#include <fusel/tensor/device.h>
#include <fusel/tensor/dtype.h>
#include <fusel/tensor/error.h>
#include <fusel/tensor/shape.h>
#include <fusel/tensor/stream.h>

#include <functional>
#include <memory>
#include <vector>

namespace fusel {

struct TensorImpl;
class Operand;

struct BackwardOptions {
  /// Keep the saved tensors, so that the same history can be replayed again.
  bool retain_graph = false;
};

/// A handle to a strided array on one device. Copies of a handle share the elements, the gradient
/// and the history, so `const` binds the handle and not the elements. A default-made Tensor is
/// undefined, which is how optional arguments are left out.
class Tensor {
 public:
  Tensor() = default;
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) noexcept = default;
  ~Tensor() = default;
  /// Points this handle at another tensor. To change the elements, use copy_().
  Tensor& operator=(Tensor other) noexcept;

  bool defined() const { return impl_ != nullptr; }
  const Shape& shape() const;
  /// In elements.
  const Shape& strides() const;
  int dim() const { return shape().size(); }
  /// A negative `dim` counts from the end, here and in every op.
  std::int64_t size(int dim) const;
  std::int64_t stride(int dim) const;
  std::int64_t numel() const;
  DType dtype() const;
  Device device() const;
  bool is_contiguous() const;
  /// The first element, in the device's memory. Autograd does not see writes through it.
  void* data_ptr() const;

  /// The elements in row-major order, converted to T. Waits for the current stream.
  template <class T>
  std::vector<T> to_vector() const {
    require_host_memory(sizeof(T));
    if constexpr (std::is_same_v<T, bool>) {
      std::vector<char> bytes(numel());
      read(bytes.data(), DType::boolean);
      return {bytes.begin(), bytes.end()};
    } else {
      std::vector<T> values(numel());
      read(values.data(), dtype_of<T>());
      return values;
    }
  }

  /// The only element, converted to T. Waits for the current stream.
  template <class T>
  T item() const {
    require_one_element();
    return to_vector<T>()[0];
  }

  // Differentiable copies. All but clone() return this tensor if it is already as asked.
  Tensor to(DType dtype) const;
  Tensor to(Device device) const;
  Tensor contiguous() const;
  Tensor clone() const;

  // Writes in place, with broadcasting. Autograd does not follow them: on a tensor that requires a
  // gradient they need NoGrad, and a backward pass that saved the old values throws.
  Tensor copy_(const Tensor& source) const;
  Tensor fill_(double value) const;
  Tensor zero_() const { return fill_(0); }
  Tensor add_(const Operand& other, double alpha = 1) const;
  Tensor mul_(const Operand& other) const;

  /// The same elements without history.
  Tensor detach() const;
  bool requires_grad() const;
  Tensor requires_grad_(bool required = true) const;
  /// Whether no recorded op made this tensor. Only leaves keep gradients.
  bool is_leaf() const;
  /// Undefined until a backward pass reaches this leaf. Asked of any other tensor, it warns once.
  Tensor grad() const;
  /// An undefined tensor drops the gradient. A 16-bit leaf may be given one in f32, into which
  /// later passes then add.
  void set_grad(const Tensor& grad) const;
  /// Adds this tensor's gradient to each leaf behind it. `grad`, the upstream gradient, has this
  /// tensor's shape, and may be left out if there is only one element. Several threads may add to
  /// one leaf at once.
  void backward(const Tensor& grad = {}, BackwardOptions options = {}) const;
  void backward(BackwardOptions options) const { backward({}, options); }

  /// Calls hook(leaf) in each backward pass, as soon as that pass has added all that it has for
  /// this leaf. Later ops have then yet to run, so a reduction between GPUs can overlap them. The
  /// result is a function that removes the hook.
  std::function<void()> register_post_accumulate_grad_hook(
      std::function<void(const Tensor& leaf)> hook) const;

  /// Says that `stream`, which did not allocate this tensor, uses it. Its memory is then not reused
  /// before that stream has caught up.
  void record_stream(Stream stream) const;

 private:
  friend struct TensorImpl;
  void read(void* values, DType dtype) const;
  void require_one_element() const;
  void require_host_memory(std::size_t element_bytes) const;

  std::shared_ptr<TensorImpl> impl_;
};

/// A tensor or a number, wherever arithmetic takes either. Numbers are held as doubles.
class Operand {
 public:
  Operand(Tensor tensor) : tensor_(std::move(tensor)) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  Operand(T number)
      : number_(static_cast<double>(number)),
        kind_(std::is_floating_point_v<T> ? DType::f32
              : std::is_same_v<T, bool>   ? DType::boolean
                                          : DType::i64),
        is_number_(true) {}

  bool is_number() const { return is_number_; }
  double number() const { return number_; }
  /// Undefined for a number.
  const Tensor& tensor() const { return tensor_; }
  DType dtype() const { return is_number_ ? kind_ : tensor_.dtype(); }

 private:
  Tensor tensor_;
  double number_ = 0;
  DType kind_ = DType::f32;
  bool is_number_ = false;
};

/// The values, with the middle of long dimensions left out, then dtype, shape and device.
std::string to_string(const Tensor& tensor);
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

}  // namespace fusel
