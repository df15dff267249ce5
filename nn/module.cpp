#include <fusel/nn/detail/state.h>
#include <fusel/nn/module.h>

#include <unordered_set>

namespace fusel::nn {
namespace {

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

/// All are converted before any is replaced, so running out of memory changes nothing.
void convert_all(const std::vector<Tensor>& tensors, std::variant<DType, Device> target) {
  const auto convert = [&](const Tensor& x) {
    return std::visit([&](auto to) { return x.to(to); }, target);
  };
  std::vector<Tensor> converted;
  std::map<const Storage*, std::size_t> bytes;
  for (const Tensor& x : tensors) bytes[impl(x).storage.get()] += x.numel() * size_of(x.dtype());
  // Tensors that fill a storage together, as packed weights do, move with it.
  std::map<const Storage*, Tensor> wholes;
  for (const Tensor& x : tensors) {
    const TensorImpl& own = impl(x);
    if (bytes[own.storage.get()] != own.storage->bytes) {
      converted.push_back(convert(x.detach()).detach());
      continue;
    }
    const auto size = static_cast<Int>(own.storage->bytes / size_of(x.dtype()));
    Tensor& whole = wholes[own.storage.get()];
    if (!whole.defined()) whole = convert(alias(x, {size}, {1}, -own.offset));
    converted.push_back(alias(whole, own.shape, own.strides, own.offset));
  }
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    swap_elements(tensors[i], converted[i]);
    tensors[i].set_grad({});
  }
}

IncompatibleKeys match_keys(const StateDict& to, const StateDict& from, bool strict) {
  const char* op = "load_state_dict";
  IncompatibleKeys keys;
  for (const auto& [name, own] : to) {
    if (from.contains(name)) {
      require_defined(op, from.at(name), name.c_str());
      require_shape(op, from.at(name), name.c_str(), own.shape());
    } else {
      if (strict) fail("{}: {} is missing", op, name);
      keys.missing_keys.push_back(name);
    }
  }
  for (const auto& [name, value] : from) {
    if (to.contains(name)) continue;
    if (strict) fail("{}: there is no place for {}", op, name);
    keys.unexpected_keys.push_back(name);
  }
  return keys;
}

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
  const StateDict own = state_dict();
  IncompatibleKeys skipped = match_keys(own, state, strict);
  for (const auto& [name, x] : own) {
    if (state.contains(name)) x.copy_(state.at(name).detach());
  }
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

void Module::claim(const std::string& name) {
  if (name.empty()) fail("Module: a parameter or child needs a name");
  if (!names_.insert(name).second) fail("Module: the name \"{}\" is already registered", name);
}

Tensor Module::register_parameter(const std::string& name, const Tensor& value) {
  require_floating("register_parameter", value, name.c_str());
  claim(name);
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
    claim(name);
    parameters_.push_back({name, {}, nullptr});
  }
  parameters_.back().member = member;
}

Tensor Module::register_buffer(const std::string& name, const Tensor& value) {
  require_defined("register_buffer", value, name.c_str());
  claim(name);
  return buffers_.emplace_back(name, packed(value.requires_grad() ? value.detach() : value)).second;
}

void Module::register_module(const std::string& name, Module& child) {
  if (&child == this) fail("register_module: \"{}\" is the module itself", name);
  claim(name);
  children_.emplace_back(name, &child);
}

}  // namespace fusel::nn
