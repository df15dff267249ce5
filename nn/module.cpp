#include <fusel/autograd/grad_mode.h>
#include <fusel/nn/detail/state.h>
#include <fusel/nn/module.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>

#include <unordered_set>

namespace fusel::nn {
namespace {

/// All are converted before any is replaced, so running out of memory changes nothing.
template <class Target>
void convert_all(const std::vector<Tensor>& parameters, Target target) {
  const NoGrad no_grad;
  std::vector<Tensor> converted;
  converted.reserve(parameters.size());
  for (const Tensor& parameter : parameters) converted.push_back(parameter.to(target).detach());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    impl(parameters[i]) = impl(converted[i].requires_grad_(parameters[i].requires_grad()));
  }
}

}  // namespace

NamedTensors Module::named_parameters() const {
  NamedTensors all = parameters_;
  for (const auto& [prefix, child] : children_) {
    for (const auto& [name, parameter] : child->named_parameters()) {
      all.emplace_back(fmt::format("{}.{}", prefix, name), parameter);
    }
  }
  std::unordered_set<const TensorImpl*> seen;
  std::erase_if(all, [&](const auto& entry) { return !seen.insert(&impl(entry.second)).second; });
  return all;
}

std::vector<Tensor> Module::parameters() const {
  std::vector<Tensor> all;
  for (const auto& [name, parameter] : named_parameters()) all.push_back(parameter);
  return all;
}

void Module::zero_grad() const {
  for (const Tensor& parameter : parameters()) parameter.set_grad({});
}

StateDict Module::state_dict() const {
  StateDict state;
  for (const auto& [name, parameter] : named_parameters()) state[name] = parameter.detach();
  return state;
}

void Module::load_state_dict(const StateDict& state) const { copy_state(state_dict(), state); }

void Module::to(DType dtype) {
  if (!is_floating(dtype)) fail("Module::to: parameters must be floating, not {}", dtype);
  convert_all(parameters(), dtype);
}

void Module::to(Device device) { convert_all(parameters(), device); }

void Module::require_new(const std::string& name) const {
  const auto has_name = [&](const auto& entry) { return entry.first == name; };
  if (name.empty()) fail("Module: a parameter or child needs a name");
  if (std::ranges::any_of(parameters_, has_name) || std::ranges::any_of(children_, has_name)) {
    fail("Module: the name \"{}\" is already registered", name);
  }
}

Tensor Module::register_parameter(const std::string& name, const Tensor& value) {
  require_floating("register_parameter", value, name.c_str());
  require_new(name);
  const Tensor leaf = packed(value.is_leaf() ? value : value.detach());
  return parameters_.emplace_back(name, leaf.requires_grad_()).second;
}

void Module::register_module(const std::string& name, Module& child) {
  require_new(name);
  if (&child == this) fail("register_module: \"{}\" is the module itself", name);
  children_.emplace_back(name, &child);
}

}  // namespace fusel::nn
