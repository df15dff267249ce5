// fusel._core: a loss with its history, for fusel.torch to put on PyTorch's tape.

#include <fusel/autograd/record.h>
#include <fusel/losses/losses.h>
#include <fusel/tensor/backend/fault.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>

#include "memory.h"

#include <fmt/ranges.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace fusel::python {
namespace {

/// The fields of Tensors in _call.py, in order. The first three may want a gradient.
enum Input : std::uint8_t {
  values,
  weight,
  bias,
  teacher_values,
  teacher_weight,
  teacher_bias,
  ids,
  tail_logprob,
  labels,
  weights,
  divisor,
  inputs
};
constexpr std::array<const char*, inputs> input_names{"the student",
                                                      "the student's weight",
                                                      "the student's bias",
                                                      "the teacher",
                                                      "the teacher's weight",
                                                      "the teacher's bias",
                                                      "TopK ids",
                                                      "TopK tail_logprob",
                                                      "labels",
                                                      "weights",
                                                      "divisor"};

/// Reads the fields of Settings in _call.py.
struct Reader {
  nb::handle settings;
  const char* op;

  template <class T>
  T get(const char* name, const char* kind = "a number") const {
    const nb::object value = settings.attr(name);
    // A tensor would pass for a number, and one that is meant to be learnt would stay as it is.
    const bool learnt = !PyFloat_Check(value.ptr()) && std::is_same_v<T, double> &&
                        nb::getattr(value, "requires_grad", nb::none()).is(Py_True);
    if (T result{}; !learnt && nb::try_cast(value, result)) return result;
    fail("{}: {} must be {}, but is {}", op, name, kind, nb::repr(value).c_str());
  }

  /// The enumerator whose name is the field's text.
  template <class Enum>
  Enum choice(const char* name, std::initializer_list<std::string_view> names) const {
    const auto text = get<std::string>(name, "a string");
    const auto found = std::ranges::find(names, text);
    if (found != names.end()) return static_cast<Enum>(found - names.begin());
    fail("{}: {} must be one of {}, but is '{}'", op, name, fmt::join(names, ", "), text);
  }
};

/// A call of a loss, apart from its tensors.
struct Call {
  enum class Taught : std::uint8_t { none, logits, head, probs, top_k };

  explicit Call(nb::handle settings) {
    taught = Reader{settings, op}.choice<Taught>("teacher",
                                                 {"none", "logits", "head", "probs", "top_k"});
    if (taught == Taught::none) op = "cross_entropy";
    const Reader read{settings, op};
    using Count = std::optional<std::int64_t>;
    wanted = read.get<std::vector<bool>>("wanted");
    student_head = {.scale = read.get<double>("scale"), .softcap = read.get<double>("softcap")};
    teacher_head = {.scale = read.get<double>("teacher_scale"),
                    .softcap = read.get<double>("teacher_softcap")};
    tail = read.choice<Tail>("tail", {"bucket", "drop", "renormalize_teacher", "renormalize_both"});
    options = {.divergence = read.choice<Divergence>(
                   "divergence", {"cross_entropy", "forward_kl", "reverse_kl", "jsd"}),
               .beta = read.get<double>("beta"),
               .temperature = read.get<double>("temperature"),
               .soft_weight = read.get<double>("soft_weight"),
               .hard_weight = read.get<double>("hard_weight"),
               .label_smoothing = read.get<double>("label_smoothing"),
               .z_loss = read.get<double>("z_loss"),
               .ignore_index = read.get<std::int64_t>("ignore_index", "an integer"),
               .shift = read.get<bool>("shift", "True or False"),
               .vocab_size = read.get<Count>("vocab_size", "an integer or None"),
               .reduction = read.choice<Reduction>("reduction", {"mean", "sum", "none"}),
               .divisor = read.get<std::optional<double>>("divisor"),
               .method = read.choice<Method>("method", {"fused", "dense"}),
               .chunk_rows = read.get<Count>("chunk_rows", "an integer or None"),
               .overwrite_logits = read.get<bool>("overwrite_logits", "True or False"),
               .metrics = read.get<bool>("metrics", "True or False")};
  }

  Loss operator()(const std::array<Tensor, inputs>& x) const {
    const auto head = [&](const Head& of, Input first) {
      return Head{x[first], x[first + 1], x[first + 2], of.scale, of.softcap};
    };
    const Student student = x[weight].defined() ? Student(head(student_head, values)) : x[values];
    LossOptions o = options;
    o.weights = x[weights];
    if (x[divisor].defined()) o.divisor = x[divisor].item<double>();
    if (taught == Taught::none) return cross_entropy(student, x[labels], o);
    o.labels = x[labels];
    const Tensor& given = x[teacher_values];
    switch (taught) {
      case Taught::head: return distill(student, head(teacher_head, teacher_values), o);
      case Taught::probs: return distill(student, Probs{given}, o);
      case Taught::top_k: return distill(student, TopK{x[ids], given, tail, x[tail_logprob]}, o);
      default: return distill(student, given, o);
    }
  }

  const char* op = "distill";
  Taught taught;
  std::vector<bool> wanted;
  Head student_head, teacher_head;
  Tail tail;
  LossOptions options;
};

/// Makes PyTorch's stream ours, and reports what an earlier kernel found, without waiting.
class OnStream {
 public:
  OnStream(Device device, void* stream) : guard_(Stream(device, stream)) {
    kernels::throw_if_faulted(device);
  }

 private:
  nb::gil_scoped_release unlocked_;
  StreamGuard guard_;
};

class History {
 public:
  History() = default;
  History(const History&) = delete;
  History& operator=(const History&) = delete;
  ~History() {
    const nb::gil_scoped_release unlocked;
    loss_ = {};
    grads_ = {};
  }

  nb::list forward(const nb::tuple& capsules, nb::handle settings, const nb::int_& stream) {
    const Call call(settings);
    std::array<Tensor, inputs> x;
    for (int i = 0; i < inputs; ++i) {
      if (capsules[i].is_none()) continue;
      const auto array = std::make_shared<Array>(nb::cast<Array>(capsules[i]));
      x[i] = view_of(array, call.op, input_names[i]);
      arrays_[i] = array;
      storages_[i] = impl(x[i]).storage;
    }
    {
      const OnStream scope(x[values].device(), PyLong_AsVoidPtr(stream.ptr()));
      for (const Input i : {values, weight, bias}) {
        if (call.wanted.at(i)) x[i] = tapped(x[i], grads_[i]);
      }
      loss_ = call(std::exchange(x, {}));
    }
    return described({loss_.value, loss_.hard, loss_.soft, loss_.count, loss_.weight_sum,
                      loss_.correct, loss_.entropy});
  }

  nb::list backward(const Array& upstream, bool retain, const nb::int_& stream) {
    const Tensor grad = view_of(std::make_shared<Array>(upstream), "backward", "grad");
    {
      const OnStream scope(grad.device(), PyLong_AsVoidPtr(stream.ptr()));
      loss_.value.backward(grad, {.retain_graph = retain});
    }
    nb::list result = described({grads_[0], grads_[1], grads_[2]});
    const nb::gil_scoped_release unlocked;
    grads_ = {};
    return result;
  }

  /// The numbers of the inputs that backward() will touch.
  std::vector<int> held() const {
    std::vector<int> numbers;
    for (int i = 0; i < inputs; ++i) {
      if (!arrays_[i].expired()) numbers.push_back(i);
    }
    return numbers;
  }

  /// Points a held input at the same values in other memory, unless their strides differ.
  bool follow(int i, const Array& moved) {
    const std::shared_ptr<Array> old = arrays_.at(i).lock();
    if (!old) return true;
    if (!std::equal(old->stride_ptr(), old->stride_ptr() + old->ndim(), moved.stride_ptr(),
                    moved.stride_ptr() + moved.ndim()))
      return false;
    if (const std::shared_ptr<Storage> storage = storages_[i].lock()) {
      *old = moved;
      storage->data = static_cast<std::byte*>(const_cast<void*>(moved.data()));
    }
    return true;
  }

 private:
  /// x, with its gradient going to `slot`. As a leaf, x would live as long as the history.
  static Tensor tapped(const Tensor& x, Tensor& slot) {
    static const Tensor& anchor = *new Tensor(empty({0}).requires_grad_());
    return record("input", x, {.inputs = {anchor}}, [&slot](const Backward& pass) {
      slot = pass.grad().contiguous();
      return Grads(1);
    });
  }

  static nb::list described(std::initializer_list<Tensor> tensors) {
    nb::list all;
    for (const Tensor& x : tensors) all.append(describe(x));
    return all;
  }

  Loss loss_;
  std::array<Tensor, 3> grads_;
  std::array<std::weak_ptr<Array>, inputs> arrays_;
  std::array<std::weak_ptr<Storage>, inputs> storages_;
};

}  // namespace
}  // namespace fusel::python

NB_MODULE(_core, module) {
  using namespace fusel;
  using namespace fusel::python;
  nb::set_leak_warnings(false);  // PyTorch may hold a history until after Python has ended

  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  const nb::exception<OutOfMemory> out_of_memory(module, "OutOfMemory", error);
  module.attr("input_names") = std::vector<std::string>(input_names.begin(), input_names.end());
  module.def("take_memory_from", take_memory_from);
  module.def(
      "synchronize", [](int gpu) { synchronize(Device::cuda(gpu)); },
      nb::call_guard<nb::gil_scoped_release>());
  nb::class_<History>(module, "History")
      .def(nb::init())
      .def("forward", &History::forward)
      .def("backward", &History::backward)
      .def("held", &History::held)
      .def("follow", &History::follow);
}
