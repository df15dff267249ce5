#include <fusel/autograd/detail/leaf.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>

#include <array>
#include <mutex>

namespace fusel {

/// Few leaves need this, so it is made on demand.
struct LeafState {
  Hooks hooks;
  std::uint64_t next_hook = 0;
  /// Marks the last write to the gradient, unless that was on the default stream.
  std::unique_ptr<Event> written;
};

namespace {

/// Leaves share a few locks, which keeps a mutex out of every tensor.
std::scoped_lock<std::mutex> lock(const TensorImpl& leaf) {
  static std::array<std::mutex, 61> mutexes;
  return std::scoped_lock(mutexes[reinterpret_cast<std::uintptr_t>(&leaf) % mutexes.size()]);
}

LeafState& state_of(TensorImpl& leaf) {
  if (!leaf.leaf) leaf.leaf = std::make_shared<LeafState>();
  return *leaf.leaf;
}

/// Runs `write` after all earlier writes to a locked leaf's gradient. The lock orders the launches,
/// but only an event orders the work of two streams.
template <class Write>
void in_order(TensorImpl& self, Write write) {
  const Device device = self.storage->device;
  const Stream stream = current_stream(device);
  const bool was_on_side_stream = self.leaf && self.leaf->written;
  if (self.grad.defined() && (was_on_side_stream || stream.handle() != nullptr)) {
    stream.wait(was_on_side_stream ? *self.leaf->written : Event({device, nullptr}));
    self.grad.record_stream(stream);
  }
  write();
  if (stream.handle() != nullptr) {
    state_of(self).written = std::make_unique<Event>(stream);
  } else if (was_on_side_stream) {
    self.leaf->written.reset();
  }
}

}  // namespace

void accumulate_grad(const Tensor& leaf, Tensor grad) {
  TensorImpl& self = impl(leaf);
  const auto locked = lock(self);
  in_order(self, [&] {
    if (self.grad.defined()) {
      self.grad.add_(grad);
    } else {
      self.grad = is_exclusive(grad) ? std::move(grad) : copy_of(grad);
    }
  });
}

bool add_to_grad(const Tensor& leaf, const std::function<bool(const Tensor&)>& add) {
  TensorImpl& self = impl(leaf);
  const auto locked = lock(self);
  bool added = false;
  if (self.grad.defined() && is_exclusive(self.grad))
    in_order(self, [&] { added = add(self.grad); });
  return added;
}

Hooks hooks_of(const Tensor& leaf) {
  const auto locked = lock(impl(leaf));
  return impl(leaf).leaf ? impl(leaf).leaf->hooks : Hooks{};
}

std::function<void()> Tensor::register_post_accumulate_grad_hook(
    std::function<void(const Tensor&)> hook) const {
  if (!is_leaf() || !requires_grad()) {
    fail("register_post_accumulate_grad_hook: the tensor must be a leaf that requires a gradient");
  }
  const auto locked = lock(*impl_);
  LeafState& state = state_of(*impl_);
  state.hooks[state.next_hook] = std::move(hook);
  return [weak = std::weak_ptr(impl_), number = state.next_hook++] {
    const std::shared_ptr<TensorImpl> leaf = weak.lock();
    if (!leaf) return;
    const auto locked = lock(*leaf);
    leaf->leaf->hooks.erase(number);
  };
}

Tensor Tensor::grad() const {
  if (static std::once_flag once; !is_leaf()) {
    std::call_once(once, [] {
      std::fputs(
          "fusel: grad() of a tensor that is no leaf is undefined, as only leaves keep their "
          "gradients; call requires_grad_() after any .to(), or use grad(loss, {tensor})\n",
          stderr);
    });
  }
  const auto locked = lock(impl(*this));
  return impl_->grad;
}

void Tensor::set_grad(const Tensor& grad) const {
  if (grad.defined()) {
    require_same_device("set_grad", *this, "the tensor", grad, "grad");
    if (grad.dtype() != compute_dtype(dtype()))
      require_alike("set_grad", *this, "the tensor", grad, "grad");
    require_shape("set_grad", grad, "grad", shape());
  }
  Tensor own = grad.defined() ? packed(grad).detach() : grad;
  const auto locked = lock(impl(*this));
  std::swap(impl_->grad, own);
}

}  // namespace fusel
