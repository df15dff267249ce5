#pragma once

#include <fusel/io/safetensors.h>

#include <string>
#include <utility>

namespace fusel::nn {

using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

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

  /// The parameters by name, without history. They share their elements with the module.
  StateDict state_dict() const;
  /// Copies values in, from any dtype and device. Unless names and shapes all match, it throws and
  /// changes nothing.
  void load_state_dict(const StateDict& state) const;

  /// Converts the parameters in place, so that every handle to one sees the change, and drops their
  /// gradients.
  void to(DType dtype);
  void to(Device device);

 protected:
  /// Returns `value` as a leaf that requires a gradient. Registering such a leaf again ties it.
  /// The module cannot see where you keep the result, so change it only through copy_().
  Tensor register_parameter(const std::string& name, const Tensor& value);
  /// Makes a member a parameter, and follows it: a leaf that is assigned to the member later takes
  /// its place, as in `out.weight = embed.weight`. The member may be undefined for now.
  void register_parameter(const std::string& name, Tensor* member);
  /// `child` must live as long as this module.
  void register_module(const std::string& name, Module& child);

 private:
  void require_new(const std::string& name) const;

  struct Parameter {
    std::string name;
    Tensor value;
    const Tensor* member;
  };
  static const Tensor& current(Parameter& parameter);

  mutable std::vector<Parameter> parameters_;
  std::vector<std::pair<std::string, Module*>> children_;
};

}  // namespace fusel::nn
