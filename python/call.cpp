#include "call.h"

#include <fusel/tensor/detail/fail.h>

#include <fmt/ranges.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

namespace fusel::python {
namespace {

struct Reader {
  nb::handle fields;
  const char* op;

  nb::handle operator[](const char* key) const {
    return PyDict_GetItem(fields.ptr(), interned(key).ptr());
  }

  Tensor tensor(const char* key, const char* name) const {
    const nb::handle given = (*this)[key];
    return given ? view_of(given, op, name) : Tensor{};
  }

  /// Leaves `value` as it is if the key is missing.
  template <class T>
  void operator()(const char* key, T& value) const {
    const nb::handle given = (*this)[key];
    if (!given) return;
    // A tensor would pass for a number, and one that is meant to be learnt would stay as it is.
    const bool learnt = std::is_same_v<T, double> && !PyFloat_Check(given.ptr()) &&
                        nb::getattr(given, "requires_grad", nb::none()).is(Py_True);
    if (!learnt && nb::try_cast(given, value)) return;
    fail("{}: {} must be {}, but is {}", op, key,
         std::is_same_v<T, bool>                          ? "True or False"
         : std::is_same_v<T, std::string>                 ? "a string"
         : std::is_same_v<T, std::int64_t>                ? "an integer"
         : std::is_same_v<T, std::optional<std::int64_t>> ? "an integer or None"
                                                          : "a number",
         nb::repr(given).c_str());
  }

  /// Reads an enumerator by its name.
  template <class Enum>
  void operator()(const char* key, Enum& value, const std::vector<Enum>& choices) const {
    std::string text = to_string(value);
    (*this)(key, text);
    if (text == to_string(value)) return;
    std::vector<std::string> names;
    for (const Enum choice : choices) {
      value = choice;
      if (names.emplace_back(to_string(choice)) == text) return;
    }
    fail("{}: {} must be one of {}, but is '{}'", op, key, fmt::join(names, ", "), text);
  }
};

Student read_student(const Reader& read) {
  Head head{read.tensor("values", "the student"), read.tensor("weight", "the student's weight"),
            read.tensor("bias", "the student's bias")};
  if (!head.weight.defined()) return head.hidden;
  read("scale", head.scale);
  read("softcap", head.softcap);
  return head;
}

Teacher read_teacher(const Reader& read, const std::string& kind) {
  Tensor values = read.tensor("teacher_values", "the teacher");
  if (kind == "logits") return values;
  if (kind == "probs") return Probs{values};
  if (kind == "head") {
    Head head{values, read.tensor("teacher_weight", "the teacher's weight"),
              read.tensor("teacher_bias", "the teacher's bias")};
    read("teacher_scale", head.scale);
    read("teacher_softcap", head.softcap);
    return head;
  }
  if (kind != "top_k") fail("{}: there is no kind of teacher '{}'", read.op, kind);
  TopK top{.ids = read.tensor("ids", "TopK ids"),
           .logprobs = values,
           .tail_logprob = read.tensor("tail_logprob", "TopK tail_logprob")};
  read("tail", top.tail, all_tails());
  read("teacher_temperature", top.temperature);
  return top;
}

LossOptions read_options(const Reader& read) {
  LossOptions o{.weights = read.tensor("weights", "weights")};
  static const std::vector<Divergence> divergences = all_divergences();
  read("divergence", o.divergence, divergences);
  read("beta", o.beta);
  read("temperature", o.temperature);
  read("soft_weight", o.soft_weight);
  read("hard_weight", o.hard_weight);
  read("label_smoothing", o.label_smoothing);
  read("z_loss", o.z_loss);
  read("ignore_index", o.ignore_index);
  read("shift", o.shift);
  read("vocab_size", o.vocab_size);
  read("reduction", o.reduction, {Reduction::mean, Reduction::sum, Reduction::none});
  read("divisor", o.divisor);
  read("method", o.method, {Method::fused, Method::dense});
  read("chunk_rows", o.chunk_rows);
  read("overwrite_logits", o.overwrite_logits);
  read("metrics", o.metrics);
  return o;
}

losses::PerInput<bool> read_wanted(const Reader& read) {
  losses::PerInput<bool> wanted;
  read("wants_values", wanted.values);
  read("wants_weight", wanted.weight);
  read("wants_bias", wanted.bias);
  return wanted;
}

Device device_of(const char* op, const Student& student) {
  const auto* head = std::get_if<Head>(&student);
  const Tensor& values = head != nullptr ? head->hidden : std::get<Tensor>(student);
  if (!values.defined()) fail("{}: the student must be a Tensor, but is NoneType", op);
  return values.device();
}

}  // namespace

Call::Call(const nb::dict& fields) {
  std::string kind;
  Reader{fields, "distill"}("teacher", kind);
  op = kind.empty() ? "cross_entropy" : "distill";
  const Reader read{fields, op};
  student = read_student(read);
  if (!kind.empty()) teacher = read_teacher(read, kind);
  options = read_options(read);
  const Tensor labels = read.tensor("labels", "labels");
  if (teacher) {
    options.labels = labels;
  } else {
    options = losses::hard_term_only(labels, options);
  }
  divisor = read.tensor("divisor_tensor", "divisor");
  wanted = read_wanted(read);
  device = device_of(op, student);
}

losses::Problem Call::problem() {
  // Reading a divisor that lies beside the student would wait for its device.
  const bool stays = divisor.defined() && divisor.device() == device && divisor.numel() == 1 &&
                     options.reduction == Reduction::mean;
  if (divisor.defined() && !stays) options.divisor = divisor.item<double>();
  losses::Problem problem =
      losses::make_problem(op, student, teacher ? &*teacher : nullptr, options);
  if (stays) problem.device_divisor = divisor;
  problem.wanted = wanted;
  problem.allocate = torch_empty;
  return problem;
}

RowsCall::RowsCall(const char* op, const nb::dict& fields) {
  const Reader read{fields, op};
  student = read_student(read);
  ids = read.tensor("ids", "ids");
  read("k", k);
  const LossOptions shared = read_options(read);
  options = {.temperature = shared.temperature,
             .weights = shared.weights,
             .vocab_size = shared.vocab_size,
             .chunk_rows = shared.chunk_rows,
             .method = shared.method};
  read("entropy", options.entropy);
  wanted = read_wanted(read);
  device = device_of(op, student);
}

losses::Problem RowsCall::log_probs_problem() const {
  losses::Problem problem = losses::log_probs_problem(student, ids, options, torch_empty);
  problem.wanted = wanted;
  return problem;
}

}  // namespace fusel::python
