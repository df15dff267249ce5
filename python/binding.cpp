// fusel._core: the forward and the backward of a loss, for fusel.torch to put on PyTorch's tape.
// It keeps no tensor from one call to the next.

#include <fusel/losses/detail/fused.h>
#include <fusel/losses/detail/reference.h>
#include <fusel/tensor/backend/fault.h>
#include <fusel/tensor/detail/impl.h>

#include "call.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace fusel::python {
namespace {

using Tensors = std::vector<Tensor>;

/// Runs `work` on PyTorch's current stream and without the GIL, and gives its tensors to Python.
template <class Work>
nb::list run(Device device, Work work) {
  const StreamGuard guard(torch_stream(device));
  Tensors results;
  {
    const nb::gil_scoped_release unlocked;
    for (const Tensor& x : work()) results.push_back(exported(x));
  }
  return to_torch(results);
}

Tensors listed(const losses::PerInput<Tensor>& grads) {
  return {grads.values, grads.weight, grads.bias};
}

Tensors listed(const Loss& loss) {
  return {loss.value,      loss.hard,    loss.soft,   loss.count,
          loss.weight_sum, loss.correct, loss.entropy};
}

/// What backward() needs beside the saved tensors.
struct Context {
  losses::Saved saved;
  std::thread::id caller = std::this_thread::get_id();
};

nb::tuple forward(const nb::dict& fields, const nb::object& on_overwrite) {
  Call call(fields);
  kernels::throw_if_faulted(call.device);
  const auto report_overwrite = [&] {
    const auto* logits = std::get_if<Tensor>(&call.student);
    if (logits != nullptr && impl(*logits).storage->surrendered) on_overwrite();
  };
  Context context;
  nb::list results;
  try {
    results = run(call.device, [&] {
      losses::Problem problem = call.problem();
      if (problem.method == Method::dense)
        return listed(losses::reference_loss(problem, call.options));
      losses::Forward done = losses::fused_forward(std::move(problem), call.options);
      Tensors all = listed(done.loss);
      std::ranges::move(done.saved.release(), std::back_inserter(all));
      context.saved = std::move(done.saved);
      return all;
    });
  } catch (...) {
    report_overwrite();
    throw;
  }
  report_overwrite();
  return nb::make_tuple(results, std::move(context));
}

nb::list backward(const Context& context, const nb::sequence& saved, nb::handle upstream,
                  bool retained) {
  const Device device = context.saved.problem.device;
  kernels::throw_if_faulted(device, context.caller);
  const Tensor grad = view_of(upstream, "backward", "the upstream gradient");
  const losses::Saved filled = context.saved.with(
      [&](std::size_t i) { return view_of(saved[i], "backward", "a saved tensor"); });
  return run(device, [&] { return listed(losses::fused_backward(filled, grad, retained)); });
}

Tensors reference_gradients(const losses::Problem& problem, const LossOptions& options,
                            const Tensor& upstream) {
  const losses::Side& student = problem.student;
  const std::array inputs{std::pair{student.values, problem.wanted.values},
                          std::pair{student.weight, problem.wanted.weight},
                          std::pair{student.bias, problem.wanted.bias}};
  for (const auto& [x, wanted] : inputs) {
    if (wanted) x.requires_grad_();
  }
  losses::reference_loss(problem, options).value.backward(upstream);
  Tensors grads;
  for (const auto& [x, wanted] : inputs) grads.push_back(wanted ? x.grad() : Tensor{});
  return grads;
}

nb::list gradients(const nb::dict& fields, nb::handle upstream) {
  Call call(fields);
  const Tensor grad = view_of(upstream, "backward", "the upstream gradient");
  return run(call.device, [&] {
    losses::Problem problem = call.problem();
    if (problem.method == Method::dense) return reference_gradients(problem, call.options, grad);
    losses::mask_rows(problem, call.options);
    return listed(losses::fused_backward({.problem = problem, .recompute = true}, grad, true));
  });
}

nb::list forward_with_gradients(const nb::dict& fields) {
  Call call(fields);
  kernels::throw_if_faulted(call.device);
  return run(call.device, [&] {
    const losses::Forward done = losses::fused_forward(call.problem(), call.options);
    Tensors all = listed(done.loss);
    std::ranges::copy(listed(done.saved.unit_grads), std::back_inserter(all));
    return all;
  });
}

}  // namespace
}  // namespace fusel::python

NB_MODULE(_core, module) {
  using namespace fusel;
  using namespace fusel::python;
  nb::set_leak_warnings(false);  // PyTorch may hold a context until after Python has ended.
  const nb::module_ torch = nb::module_::import_("torch");
  connect(torch);

  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  const nb::exception<OutOfMemory> out_of_memory(
      module, "OutOfMemory", nb::make_tuple(nb::handle(error), torch.attr("OutOfMemoryError")));
  std::vector<std::string> divergences;
  for (const Divergence divergence : all_divergences())
    divergences.push_back(to_string(divergence));
  module.attr("divergences") = divergences;

  const nb::class_<Context> context(module, "Context");
  module.def("forward", &forward, nb::arg("fields"), nb::arg("on_overwrite") = nb::none());
  module.def("backward", &backward);
  module.def("forward_with_gradients", &forward_with_gradients);
  module.def("gradients", &gradients);
  module.def(
      "synchronize", [](int gpu) { synchronize(Device::cuda(gpu)); },
      nb::call_guard<nb::gil_scoped_release>());
}
