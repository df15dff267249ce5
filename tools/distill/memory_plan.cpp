#include "memory_plan.h"

namespace distill {
namespace {

/// The bytes that a rank holds whatever its batch. `with_optimizer` adds the gradients too.
double resident_bytes(const Settings& s, const Inputs& inputs, bool with_optimizer) {
  const double element = size_of(s.dtype), parameters = inputs.student.parameter_count();
  // Each weight has two moments in f32, and an f32 master if it has 16 bits. The ranks share those,
  // and the mean gradient.
  const double shared = (s.dtype == DType::f32 ? 8 : 12) + (s.ranks.size() > 1 ? 4 : 0);
  return parameters * (element + (with_optimizer ? element + shared / s.ranks.size() : 0)) +
         (inputs.teacher ? inputs.teacher->parameter_count() * element : 0);
}

/// A lower bound of what the student keeps of a token for backward.
double activation_bytes(const Settings& s, const nn::ModelSpec& student, bool recompute) {
  const auto layers = static_cast<double>(student.layers.size());
  const double whole = student.activations_per_token();
  const double logits =
      s.objective.method == Method::dense ? 8.0 * static_cast<double>(student.vocab_size) : 0;
  return logits + size_of(s.dtype) *
                      (recompute
                           ? whole / layers + layers * static_cast<double>(student.hidden_size)
                           : whole);
}

/// The rows that fit beside all else, by a cautious estimate.
Int rows_that_fit(const Settings& s, const Inputs& inputs, Int time, bool recompute) {
  const nn::ModelSpec& student = inputs.student;
  // Measured steps take 1.3 to 1.6 times the bound. With few layers, backward's own tensors matter.
  double per_token =
      1.7 * activation_bytes(s, student, recompute) + inference_bytes_per_token(student, s.dtype);
  if (inputs.teacher) {
    per_token = std::max(per_token, inference_bytes_per_token(*inputs.teacher, s.dtype)) +
                static_cast<double>((1 + std::ssize(s.teacher_layers)) *
                                    inputs.teacher->hidden_size * size_of(s.dtype));
  }
  // Several batches sum their gradients in f32, and the loss holds a chunk of logits and the
  // head's gradient.
  const double sums = s.dtype == DType::f32 ? 0 : 4 * student.parameter_count();
  const auto loss = static_cast<double>(student.vocab_size * (4 * student.hidden_size + 8192));
  const double room = memory_budget(s.device) - resident_bytes(s, inputs, true) - sums - loss;
  return static_cast<Int>(std::max(0.0, room / per_token)) / time;
}

}  // namespace

void plan_memory(Settings& s, const Inputs& inputs, const Feed& feed) {
  const Int time = feed.max_time();
  if (!s.flags.is_set(s.batch)) {
    if (!s.flags.is_set(s.recompute)) s.recompute = rows_that_fit(s, inputs, time, false) == 0;
    const Int wanted = (feed.rank_rows() + s.accumulate - 1) / s.accumulate;
    s.batch = std::clamp<Int>(rows_that_fit(s, inputs, time, s.recompute), 1, wanted);
  }
  s.batch = std::min(s.batch, feed.rank_rows());

  // A frozen weight has no state, and how many there are is not known yet.
  const double resident = resident_bytes(s, inputs, s.freeze.empty());
  require_memory(
      s.device, resident,
      fmt::format("training a student of {:.3g} parameters", inputs.student.parameter_count()));
  const double tokens_and_labels =
      16.0 * static_cast<double>(feed.rank_rows()) * static_cast<double>(time);
  require_memory(
      s.device,
      resident + tokens_and_labels +
          static_cast<double>(s.batch * time) * activation_bytes(s, inputs.student, s.recompute),
      fmt::format("a step of {} rows, with --batch {} × {} tokens{}", feed.rank_rows(), s.batch,
                  time, s.recompute ? "" : " and no --recompute"));
}

}  // namespace distill
