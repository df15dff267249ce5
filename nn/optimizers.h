#pragma once

#include <fusel/dist/communicator.h>
#include <fusel/nn/module.h>

#include <optional>

namespace fusel::nn {

class Buckets;

/// What parameters() or named_parameters() gives, or tensors in braces. Names may be empty.
struct ParamList : NamedTensors {
  ParamList(NamedTensors named) : NamedTensors(std::move(named)) {}
  ParamList(std::initializer_list<Tensor> tensors = {}) : ParamList(std::vector(tensors)) {}
  ParamList(const std::vector<Tensor>& tensors) {
    for (const Tensor& tensor : tensors) emplace_back("", tensor);
  }
};

/// Parameters with settings of their own. A setting that is left out is the optimizer's.
struct ParamGroup {
  ParamList params{};
  std::optional<double> weight_decay{};
  /// It keeps its ratio to the optimizer's own when set_lr() changes that.
  std::optional<double> lr{};
};

/// Updates each parameter that has a gradient. A 16-bit parameter gets an f32
/// master copy, so that small updates add up; if you write to the parameter, the copy follows.
class Optimizer {
 public:
  virtual ~Optimizer() = default;
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;

  /// Appends parameters to the list, such as norms and biases without weight decay.
  void add_param_group(const ParamGroup& group);

  /// Makes the training data parallel. Every rank calls it, after the last add_param_group() and
  /// before the first step or load. With one rank it does nothing.
  ///
  /// The parameters take rank 0's values. A step then follows the mean of the ranks' gradients,
  /// which backward sends in buckets of `bucket_size` elements, and each rank keeps only its share
  /// of the state. A parameter's grad() stays the rank's own, so clip with clip_and_step().
  /// Ranks may use different parameters, but a backward pass that sends is a collective.
  void distribute(const dist::Communicator& world, std::int64_t bucket_size = 1 << 24);
  /// Turn this off for each backward pass of a step but its last. step() sends what is left.
  void set_requires_gradient_sync(bool required);

  /// Throws if a module has replaced one of the parameters since the optimizer was made.
  void step() { take_step({}); }
  /// Steps as after clip_grad_norm_(), and returns the norm. AdamW applies the factor as it reads
  /// the gradients, and leaves them as they are. It does not wait for the device.
  Tensor clip_and_step(double max_norm) { return take_step(max_norm); }
  /// Drops the gradients, which frees their memory.
  void zero_grad();

  /// Each parameter's step count, moments and master, as "NAME.steps", "NAME.moment1" and so on.
  /// A parameter that was given without a name goes by its place in the list: "0.steps".
  /// After distribute(), every rank calls it. Rank 0 gets it all on the CPU, and the others
  /// nothing.
  StateDict state_dict() const;
  /// Unless names and shapes all match, it throws and changes nothing.
  /// After distribute(), each rank is given the whole state, and copies its share.
  void load_state_dict(const StateDict& state);

  std::vector<Tensor> parameters() const;
  double lr() const { return lr_; }
  void set_lr(double lr);

 protected:
  /// A parameter and its state, which is made at its first step and follows it between devices.
  struct Slot {
    std::string name{};
    Tensor parameter, master{};
    std::vector<Tensor> moments{};
    std::int64_t steps = 0;  // The step in progress is included.
    std::optional<double> weight_decay{};
    double lr_factor = 1;
    std::weak_ptr<const void> derived{};  // See require_in_use().
  };

  /// The parameters are distinct contiguous leaves.
  Optimizer(const char* name, const ParamList& parameters, double lr, int moments);
  virtual void update(const Slot& slot) = 0;
  /// Whether update() treats each element alone. After distribute() it gets flat pieces of the
  /// parameters, so any other rule is refused there.
  virtual bool is_elementwise() const { return false; }
  /// Updates all these slots, with their gradients times `factor` if that is defined.
  virtual void update_all(const std::vector<const Slot*>& slots, const Tensor& factor);

 private:
  /// Returns the gradients' norm, if there is a `max_norm`.
  Tensor take_step(std::optional<double> max_norm);
  /// Gives each shard the mean gradient of its piece, if any rank has one.
  void reduce_into_shards();
  static void make_state(Slot& slot);
  /// The master and the moments, by name. They are undefined until they are made.
  static StateDict state_of(const Slot& slot);
  StateDict gather_state() const;
  void require_in_use(Slot& slot) const;

  const char* name_;
  int moments_;
  std::vector<Slot> slots_;
  double lr_ = 0;
  // After distribute(), slots_ only count steps, and these hold the state of this rank's pieces.
  std::vector<Slot> shards_;
  std::shared_ptr<Buckets> buckets_;
};

struct SGDOptions {
  double lr = 1e-3, momentum = 0, weight_decay = 0;
};

/// v = momentum * v + grad + weight_decay * p, then p -= lr * v.
class SGD : public Optimizer {
 public:
  explicit SGD(const ParamList& parameters, const SGDOptions& options = {});

 private:
  void update(const Slot& slot) override;
  bool is_elementwise() const override { return true; }
  SGDOptions options_;
};

struct AdamWOptions {
  double lr = 1e-3, beta1 = 0.9, beta2 = 0.999, eps = 1e-8, weight_decay = 1e-2;
};

/// Adam with decoupled weight decay, as PyTorch defines it.
class AdamW : public Optimizer {
 public:
  explicit AdamW(const ParamList& parameters, const AdamWOptions& options = {});

 private:
  void update(const Slot& slot) override { update_all({&slot}, {}); }
  void update_all(const std::vector<const Slot*>& slots, const Tensor& factor) override;
  bool is_elementwise() const override { return true; }
  AdamWOptions options_;
};

/// Scales the gradients so that their joint 2-norm is at most `max_norm`, and returns the norm that
/// they had. It does not wait for the device.
Tensor clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm);

}  // namespace fusel::nn
