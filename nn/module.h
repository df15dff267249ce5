#pragma once

#include <fusel/io/safetensors.h>

#include <deque>
#include <set>
#include <string>
#include <utility>

namespace fusel::nn {

using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

/// What load_state_dict() left out, when it was not strict.
struct IncompatibleKeys {
  std::vector<std::string> missing_keys{}, unexpected_keys{};
};

/// The base of a model. Keep parameters and child modules as members, and register them in the
/// constructor. A module refers to its children, so it can be neither copied nor moved.
class Module {
 public:
  Module() = default;
  virtual ~Module();
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  /// This module's, then each child's as "child.name". A tied parameter comes once.
  NamedTensors named_parameters() const;
  std::vector<Tensor> parameters() const;
  void zero_grad() const;

  /// The same for the state that is not trained.
  NamedTensors named_buffers() const;

  /// Sets is_training() here and in every child. A module starts in training.
  void train(bool training = true);
  void eval() { train(false); }
  bool is_training() const { return training_; }

  /// The parameters and the buffers by name, without history. They share their elements with the
  /// module.
  StateDict state_dict() const;
  /// Copies values in, from any dtype and device. Unless names and shapes all match, it throws and
  /// changes nothing. Without `strict`, the names that only one side has are skipped and returned.
  IncompatibleKeys load_state_dict(const StateDict& state, bool strict = true) const;

  /// Converts the parameters and the buffers in place, so that every handle to one sees the change,
  /// and drops their gradients. A buffer that is not floating keeps its dtype.
  void to(DType dtype);
  void to(Device device);

  /// `child` must live as long as this module.
  void register_module(const std::string& name, Module& child);

 protected:
  /// Returns `value` as a leaf that requires a gradient. Registering such a leaf again ties it.
  /// The module cannot see where you keep the result, so change it only through copy_().
  Tensor register_parameter(const std::string& name, const Tensor& value);
  /// Makes a member a parameter, and follows it: a leaf that is assigned to the member later takes
  /// its place, as in `out.weight = embed.weight`. The member may be undefined for now.
  void register_parameter(const std::string& name, Tensor* member);
  /// Returns a tensor that is saved and moved with the module, but not trained. Change it in place.
  Tensor register_buffer(const std::string& name, const Tensor& value);

 private:
  void claim(const std::string& name);

  struct Parameter {
    std::string name;
    Tensor value;
    const Tensor* member;
  };
  static const Tensor& current(Parameter& parameter);

  mutable std::vector<Parameter> parameters_;
  std::vector<std::pair<std::string, Module*>> children_;
  NamedTensors buffers_;
  std::set<std::string> names_;  // of all three
  bool training_ = true;
};

/// Owns modules of one type, as the children "0", "1" and so on.
template <class M>
class ModuleList : public Module {
 public:
  ModuleList() = default;
  /// `count` modules, each made from `args`.
  template <class... Args>
  explicit ModuleList(std::size_t count, const Args&... args) {
    while (size() < count) emplace_back(args...);
  }

  template <class... Args>
  M& emplace_back(Args&&... args) {
    M& made = modules_.emplace_back(std::forward<Args>(args)...);
    register_module(std::to_string(size() - 1), made);
    return made;
  }

  std::size_t size() const { return modules_.size(); }
  M& operator[](std::size_t i) { return modules_.at(i); }
  const M& operator[](std::size_t i) const { return modules_.at(i); }
  auto begin() { return modules_.begin(); }
  auto end() { return modules_.end(); }
  auto begin() const { return modules_.begin(); }
  auto end() const { return modules_.end(); }

 private:
  std::deque<M> modules_;  // A deque never moves its elements.
};

}  // namespace fusel::nn
