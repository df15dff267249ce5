#include "loss_support.h"

#include "oracle.h"

#include <fmt/core.h>

namespace fusel::test {
namespace {

Values values_if_any(const Tensor& x) { return x.defined() ? values(x) : Values{}; }

oracle::Model model(const Tensor& x) { return {.values = values(x), .width = x.size(-1)}; }

oracle::Model model(const Head& h) {
  return {values(h.hidden), values(h.weight), values_if_any(h.bias),
          h.weight.size(0), h.weight.size(1), h.scale,
          h.softcap};
}

Shape batch_of(const Call& call) {
  const Shape shape = call.inputs()[0].shape();
  return shape.without(shape.size() - 1);
}

oracle::Problem restate(const Call& call) {
  const LossOptions& o = call.options;
  const Shape batch = batch_of(call);
  oracle::Problem p{.rows = batch.numel(),
                    .length = batch.empty() ? 1 : batch[batch.size() - 1],
                    .student = std::visit([](const auto& s) { return model(s); }, call.student),
                    .divergence = to_string(o.divergence),
                    .reduction = to_string(o.reduction),
                    .beta = o.beta,
                    .temperature = o.temperature,
                    .soft_weight = o.soft_weight,
                    .hard_weight = call.teacher ? o.hard_weight : 1,
                    .smoothing = o.label_smoothing,
                    .z_loss = o.z_loss,
                    .labels = values_if_any(o.labels),
                    .weights = values_if_any(o.weights),
                    .ignore_index = static_cast<double>(o.ignore_index),
                    .shift = o.shift,
                    .divisor = o.divisor,
                    .upstream = values(call.upstream)};
  p.vocab = o.vocab_size.value_or(p.student.width);
  if (!call.teacher) return p;
  p.target = "logits";
  if (const auto* top = std::get_if<TopK>(&*call.teacher)) {
    p.target = "top_k";
    p.ids = values(top->ids);
    p.logprobs = values(top->logprobs);
    p.tail_logprob = values_if_any(top->tail_logprob);
    p.tail = to_string(top->tail);
  } else if (const auto* probs = std::get_if<Probs>(&*call.teacher)) {
    p.target = "probs";
    p.teacher = model(probs->values);
  } else if (const auto* head = std::get_if<Head>(&*call.teacher)) {
    p.teacher = model(*head);
  } else {
    p.teacher = model(std::get<Tensor>(*call.teacher));
  }
  return p;
}

std::string show(const Tensor& x) {
  if (!x.defined()) return "none";
  return fmt::format("{}{}/{}{}", to_string(x.dtype()), to_string(x.shape()),
                     to_string(x.strides()), x.requires_grad() ? " with grad" : "");
}

std::string show(const Head& h) {
  return fmt::format("Head({}, {}, {}, scale {}, softcap {})", show(h.hidden), show(h.weight),
                     show(h.bias), h.scale, h.softcap);
}

std::string show(const Probs& p) { return "Probs(" + show(p.values) + ")"; }

std::string show(const TopK& t) {
  return fmt::format("TopK({}, {}, {}, {})", show(t.ids), show(t.logprobs), to_string(t.tail),
                     show(t.tail_logprob));
}

/// A NaN is the worst of all.
void keep_worst(double& worst, double error) {
  if (!(error <= worst) && !std::isnan(worst)) worst = error;
}

double ratio(double difference, double size) { return difference == 0 ? 0 : difference / size; }

/// The power of two that brings the largest gradient to about 1000.
double loss_scale(const oracle::Answer& answer) {
  double largest = 1e-20;
  for (const auto* part : {&answer.logits, &answer.hidden, &answer.weight, &answer.bias}) {
    for (const double v : part->terms) largest = std::max(largest, v);
  }
  return std::exp2(10 - std::ceil(std::log2(largest)));
}

double loss_error(const Tensor& actual, const Values& expected, Scale scale) {
  const double size = std::max(norm(expected), scale == Scale::tiny ? 1.0 : 0.0);
  return ratio(distance(values(actual), expected), size);
}

void clear_gradients(const Tensors& inputs) {
  for (const Tensor& x : inputs) {
    if (x.defined()) x.set_grad({});
  }
}

/// One for each of Call::inputs().
std::vector<oracle::Gradient> gradients_of(const oracle::Answer& answer, std::size_t inputs) {
  if (inputs == 1) return {answer.logits};
  return {answer.hidden, answer.weight, answer.bias};
}

/// The gradient of |p - q| jumps where p = q. Where they differ by less than the rounding of their
/// logarithms, either side of the jump is right. This gives the distance between the two sides for
/// each input, which is 0 unless the call has such a tie.
Values doubt_of_ties(const Call& call) {
  if (!call.teacher || call.options.divergence != Divergence::total_variation) return {};
  const Tensors inputs = call.inputs();
  oracle::Problem problem = restate(call);
  problem.tie = inputs[0].dtype() == DType::f64 ? 1e-13 : 1e-5;
  const auto above = gradients_of(oracle::solve(problem), inputs.size());
  problem.tie = -problem.tie;
  const auto below = gradients_of(oracle::solve(problem), inputs.size());
  Values doubt(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i)
    doubt[i] = distance(above[i].exact, below[i].exact);
  return doubt;
}

/// Two logits that differ by less than f32's rounding may swap. Of equal ones the first must win.
void expect_argmax(const Values& found, const Values& exact, oracle::Problem problem) {
  if (found == exact) return;
  const auto log_probs_at = [&](const Values& ids) {
    problem.ids = ids;
    return oracle::solve_log_probs(problem, Values(problem.rows)).value;
  };
  problem.upstream = Values(problem.rows);
  const Values best = log_probs_at(exact), chosen = log_probs_at(found);
  for (std::size_t i = 0; i < found.size(); ++i) {
    const double gap = best[i] - chosen[i];
    EXPECT_TRUE(found[i] == exact[i] || (gap > 0 && gap < 1e-5)) << "row " << i << ", by " << gap;
  }
}

/// The worst error among the gradients that backward has left on `inputs`, which are `boost` times
/// the exact ones.
double gradient_error(const Tensors& inputs, const oracle::Answer& exact, double boost, Scale scale,
                      Values doubt = {}) {
  const auto gradients = gradients_of(exact, inputs.size());
  doubt.resize(inputs.size());
  double worst = 0;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined()) continue;
    EXPECT_EQ(inputs[i].grad().defined(), inputs[i].requires_grad());
    if (!inputs[i].grad().defined()) continue;
    const Tensor actual = inputs[i].grad().to(Device::cpu()).to(DType::f64) / boost;
    const auto& [expected, terms] = gradients[i];
    const Tensor untouched = from_vector(terms, actual.shape()) == 0;
    EXPECT_EQ(sum(where(untouched, abs(actual), 0)).item<double>(), 0) << "input " << i;
    const double off = distance(values(actual), expected) - doubt[i];
    keep_worst(worst, ratio(off < 0 ? 0 : off, norm(scale == Scale::tiny ? terms : expected)));
  }
  return worst;
}

}  // namespace

Loss Call::operator()() const {
  if (teacher) return distill(student, *teacher, options);
  LossOptions rest = options;
  rest.labels = {};
  return cross_entropy(student, options.labels, rest);
}

Tensors Call::inputs() const {
  if (const auto* head = std::get_if<Head>(&student))
    return {head->hidden, head->weight, head->bias};
  return {std::get<Tensor>(student)};
}

Call Call::with(Method method) const {
  Call other = *this;
  other.options.method = method;
  return other;
}

std::string describe(const Call& call) {
  const auto any = [](const auto& side) { return show(side); };
  const LossOptions& o = call.options;
  return fmt::format(
      "student {}\nteacher {}\n{} {}, beta {}, temperature {}, soft {}, hard {}, smoothing {}, "
      "z_loss {}\nlabels {}, weights {}, shift {}, vocab_size {}, {} / {}, chunk_rows {}, "
      "overwrite {}, metrics {}",
      std::visit(any, call.student), call.teacher ? std::visit(any, *call.teacher) : "labels",
      o.method == Method::dense ? "dense" : "fused", to_string(o.divergence), o.beta, o.temperature,
      o.soft_weight, o.hard_weight, o.label_smoothing, o.z_loss, show(o.labels), show(o.weights),
      o.shift, o.vocab_size.value_or(0), to_string(o.reduction), o.divisor.value_or(0),
      o.chunk_rows.value_or(0), o.overwrite_logits, o.metrics);
}

bool cancels(const Call& call) {
  const Divergence divergence = call.options.divergence;
  const bool mixes = divergence == Divergence::jsd || divergence == Divergence::skew_forward_kl ||
                     divergence == Divergence::skew_reverse_kl;
  const bool bounded = divergence == Divergence::total_variation ||
                       (mixes && call.options.beta > 0 && call.options.beta < 1);
  if (!bounded || !call.teacher || std::holds_alternative<TopK>(*call.teacher)) return false;
  const oracle::Gradient gradient = oracle::solve(restate(call)).logits;
  return norm(gradient.exact) < 1e-3 * norm(gradient.terms);
}

bool has_epilogues(Device device) { return losses::capabilities_of(device).hopper; }

Errors promised(DType dtype) {
  return dtype == DType::f64   ? Errors{1e-12, 1e-10}
         : dtype == DType::f32 ? Errors{1e-5, 1e-4}
                               : Errors{1e-4, 5e-3};
}

Errors measure(Call call, Scale scale) {
  const Tensors inputs = call.inputs();
  const DType dtype = inputs[0].dtype();
  const Shape shape = call.options.reduction == Reduction::none ? batch_of(call) : Shape{};
  if (!call.upstream.defined())
    call.upstream = ones(shape, compute_dtype(dtype), inputs[0].device());
  const oracle::Answer exact = oracle::solve(restate(call));
  const double boost = dtype == DType::f16 ? loss_scale(exact) : 1;

  const Values doubt = doubt_of_ties(call);  // The call may overwrite its logits.
  const Loss loss = call();
  EXPECT_EQ(loss.value.dtype(), compute_dtype(dtype));
  EXPECT_EQ(loss.value.shape(), shape);
  EXPECT_FALSE(loss.hard.requires_grad() || loss.soft.requires_grad());
  EXPECT_EQ(loss.count.item<double>(), exact.count);
  EXPECT_TRUE(close(loss.weight_sum, {exact.weight_sum}, 1e-6));
  if (call.options.metrics) {
    EXPECT_EQ(loss.correct.item<double>(), exact.correct);
    EXPECT_TRUE(close(loss.entropy, {exact.entropy}, 1e-4, 1e-5 * exact.count));
    EXPECT_EQ(loss.agreement.item<double>(), exact.agreement);
    EXPECT_TRUE(close(loss.soft_entropy, {exact.soft_entropy}, 1e-4, 1e-5 * exact.count));
  }
  Errors errors;
  for (const auto& [actual, expected] :
       {std::pair{loss.value, exact.value}, {loss.hard, exact.hard}, {loss.soft, exact.soft}}) {
    keep_worst(errors.loss, loss_error(actual, expected, scale));
  }
  const bool learns = std::ranges::any_of(inputs, needs_grad);
  EXPECT_EQ(loss.value.requires_grad(), learns);
  if (!learns || !loss.value.requires_grad()) return errors;

  clear_gradients(inputs);
  loss.value.backward(call.upstream * boost);
  errors.gradient = gradient_error(inputs, exact, boost, scale, doubt);
  return errors;
}

Errors measure(const LogProbsCall& call, Scale scale) {
  const LogProbsOptions& o = call.options;
  const Call same{
      .student = call.student,
      .options{.temperature = o.temperature, .weights = o.weights, .vocab_size = o.vocab_size},
      .upstream = call.upstream.values};
  const Tensors inputs = same.inputs();
  oracle::Problem problem = restate(same);
  problem.ids = values(call.ids);
  const oracle::Answer exact = oracle::solve_log_probs(
      problem, o.entropy ? values(call.upstream.entropy) : Values(problem.rows));

  const LogProbs found = log_probs(call.student, call.ids, o);
  EXPECT_EQ(found.values.shape(), call.ids.shape());
  EXPECT_EQ(found.values.dtype(), compute_dtype(inputs[0].dtype()));
  EXPECT_EQ(found.argmax.shape(), batch_of(same));
  expect_argmax(values(found.argmax), exact.hard, problem);
  EXPECT_EQ(found.entropy.defined(), o.entropy);
  Errors errors{.loss = loss_error(found.values, exact.value, scale)};
  if (o.entropy) keep_worst(errors.loss, loss_error(found.entropy, exact.soft, scale));
  EXPECT_EQ(found.values.requires_grad(), std::ranges::any_of(inputs, needs_grad));
  if (!found.values.requires_grad()) return errors;

  const double boost = inputs[0].dtype() == DType::f16 ? loss_scale(exact) : 1;
  Tensor total = sum(found.values * call.upstream.values);
  if (o.entropy) total = total + sum(found.entropy * call.upstream.entropy);
  clear_gradients(inputs);
  (total * boost).backward();
  errors.gradient = gradient_error(inputs, exact, boost, scale);
  return errors;
}

testing::AssertionResult within(Errors errors, Errors limits) {
  if (errors.loss <= limits.loss && errors.gradient <= limits.gradient)
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << fmt::format(
             "the loss is off by {:.2e} (limit {:.0e}), the gradient by {:.2e} (limit {:.0e})",
             errors.loss, limits.loss, errors.gradient, limits.gradient);
}

testing::AssertionResult accurate(const Call& call, Scale scale) {
  return within(measure(call, scale), promised(call.inputs()[0].dtype())) << '\n' << describe(call);
}

TopK top_k_of(const Tensor& logits, std::int64_t k, Tail tail) {
  const auto [logprobs, ids] =
      topk(log_softmax(logits.detach().to(compute_dtype(logits.dtype())), -1), k);
  return {ids, logprobs, tail};
}

}  // namespace fusel::test
