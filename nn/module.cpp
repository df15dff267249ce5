#include <fusel/nn/detail/state.h>
#include <fusel/nn/module.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>

#include <unordered_set>

namespace fusel::nn {
namespace {

/// All are converted before any is replaced, so running out of memory changes nothing.
template <class Target>
void convert_all(const std::vector<Tensor>& tensors, Target target) {
  std::vector<Tensor> converted;
  std::map<const Storage*, std::size_t> bytes;
  for (const Tensor& x : tensors) bytes[impl(x).storage.get()] += x.numel() * size_of(x.dtype());
  // Tensors that fill a storage together, as packed weights do, move with it.
  std::map<const Storage*, Tensor> wholes;
  for (const Tensor& x : tensors) {
    const TensorImpl& own = impl(x);
    if (bytes[own.storage.get()] != own.storage->bytes) {
      converted.push_back(x.detach().to(target).detach());
      continue;
    }
    const auto size = static_cast<Int>(own.storage->bytes / size_of(x.dtype()));
    Tensor& whole = wholes[own.storage.get()];
    if (!whole.defined()) whole = alias(x, {size}, {1}, -own.offset).to(target);
    converted.push_back(alias(whole, own.shape, own.strides, own.offset));
  }
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    swap_elements(tensors[i], converted[i]);
    tensors[i].set_grad({});
  }
}

/// A tensor that is tied comes once.
NamedTensors with_children(NamedTensors all, const auto& children, auto list) {
  for (const auto& [prefix, child] : children) {
    for (const auto& [name, x] : (child->*list)())
      all.emplace_back(fmt::format("{}.{}", prefix, name), x);
  }
  std::unordered_set<const TensorImpl*> seen;
  std::erase_if(all, [&](const auto& entry) { return !seen.insert(&impl(entry.second)).second; });
  return all;
}

void link(const Tensor& parameter, const std::string& name, const Tensor* member) {
  std::shared_ptr<ParameterLink>& own = impl(parameter).parameter;
  if (!own) own = std::make_shared<ParameterLink>(name);
  if (own->member == nullptr) own->member = member;
  own->replaced = false;
}

/// Leaves no pointer to a member that is about to go.
void unlink(const Tensor& parameter, const Tensor* member) {
  if (!parameter.defined()) return;
  ParameterLink& own = *impl(parameter).parameter;
  if (own.member == member) own.member = nullptr;
}

}  // namespace

Module::~Module() {
  for (const Parameter& parameter : parameters_) unlink(parameter.value, parameter.member);
}

const Tensor& Module::current(Parameter& parameter) {
  auto& [name, value, member] = parameter;
  if (member == nullptr) {
    if (TensorImpl::of(value).use_count() == 1 && impl(value).parameter->handle_reassigned) {
      fail(
          "Module: another tensor was assigned in place of the parameter \"{0}\"; copy_() the "
          "values into it, or register the member with register_parameter(\"{0}\", &member)",
          name);
    }
    return value;
  }
  // A member with a history, such as base + lora, is computed from parameters and is not one.
  if (member->defined() ? !member->is_leaf() || is_same(*member, value) : !value.defined())
    return value;
  if (value.defined() && impl(value).parameter->member == member) {
    unlink(value, member);
    impl(value).parameter->replaced = member->defined() && member->requires_grad();
  }
  value = *member;
  if (value.defined()) link(value, name, member);
  return value;
}

NamedTensors Module::named_parameters() const {
  NamedTensors all;
  for (Parameter& parameter : parameters_) {
    if (const Tensor& value = current(parameter); value.defined())
      all.emplace_back(parameter.name, value);
  }
  return with_children(std::move(all), children_, &Module::named_parameters);
}

NamedTensors Module::named_buffers() const {
  return with_children(buffers_, children_, &Module::named_buffers);
}

void Module::train(bool training) {
  training_ = training;
  for (const auto& [name, child] : children_) child->train(training);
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
  for (const auto& [name, buffer] : named_buffers()) state[name] = buffer.detach();
  return state;
}

IncompatibleKeys Module::load_state_dict(const StateDict& state, bool strict) const {
  StateDict own = state_dict(), given = state;
  IncompatibleKeys skipped;
  const auto skip = [](StateDict& from, const StateDict& other, std::vector<std::string>& names) {
    std::erase_if(from, [&](const auto& entry) {
      if (!other.contains(entry.first)) names.push_back(entry.first);
      return !other.contains(entry.first);
    });
  };
  if (!strict) {
    skip(own, given, skipped.missing_keys);
    skip(given, own, skipped.unexpected_keys);
  }
  copy_state(own, given);
  return skipped;
}

void Module::to(DType dtype) {
  if (!is_floating(dtype)) fail("Module::to: parameters must be floating, not {}", dtype);
  convert_all(floating_state(*this), dtype);
}

void Module::to(Device device) {
  std::vector<Tensor> all = parameters();
  for (const auto& [name, buffer] : named_buffers()) all.push_back(buffer);
  convert_all(all, device);
}

void Module::require_new(const std::string& name) const {
  if (name.empty()) fail("Module: a parameter or child needs a name");
  if (std::ranges::count(parameters_, name, &Parameter::name) > 0 ||
      std::ranges::count(buffers_, name, &NamedTensors::value_type::first) > 0 ||
      std::ranges::any_of(children_, [&](const auto& child) { return child.first == name; })) {
    fail("Module: the name \"{}\" is already registered", name);
  }
}

Tensor Module::register_parameter(const std::string& name, const Tensor& value) {
  require_floating("register_parameter", value, name.c_str());
  require_new(name);
  const Tensor leaf = packed(value.is_leaf() ? value : value.detach());
  link(leaf.requires_grad_(), name, nullptr);
  parameters_.push_back({name, leaf, nullptr});
  return leaf;
}

void Module::register_parameter(const std::string& name, Tensor* member) {
  if (member == nullptr) fail("register_parameter: the member for \"{}\" is null", name);
  if (member->defined()) {
    *member = register_parameter(name, *member);
    link(*member, name, member);
  } else {
    require_new(name);
    parameters_.push_back({name, {}, nullptr});
  }
  parameters_.back().member = member;
}

Tensor Module::register_buffer(const std::string& name, const Tensor& value) {
  require_defined("register_buffer", value, name.c_str());
  require_new(name);
  return buffers_.emplace_back(name, packed(value.requires_grad() ? value.detach() : value)).second;
}

void Module::register_module(const std::string& name, Module& child) {
  require_new(name);
  if (&child == this) fail("register_module: \"{}\" is the module itself", name);
  children_.emplace_back(name, &child);
}

}  // namespace fusel::nn
