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

bool is_jsd_at_its_ceiling(const Call& call) {
  const double beta = call.options.beta;
  if (!call.teacher || call.options.divergence != Divergence::jsd || beta == 0 || beta == 1)
    return false;
  Call summed = call;
  summed.options.reduction = Reduction::sum;
  summed.options.divisor = {};
  summed.upstream = ones({});
  const oracle::Answer exact = oracle::solve(restate(summed));
  const double ceiling = -beta * std::log(beta) - (1 - beta) * std::log1p(-beta);
  return exact.soft[0] > (1 - 1e-3) * ceiling * exact.weight_sum;
}

bool takes_exp_epilogue(Device device) { return losses::capabilities_of(device).hopper; }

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

  const Loss loss = call();
  EXPECT_EQ(loss.value.dtype(), compute_dtype(dtype));
  EXPECT_EQ(loss.value.shape(), shape);
  EXPECT_FALSE(loss.hard.requires_grad() || loss.soft.requires_grad());
  EXPECT_EQ(loss.count.item<double>(), exact.count);
  EXPECT_TRUE(close(loss.weight_sum, {exact.weight_sum}, 1e-6));
  if (call.options.metrics) {
    EXPECT_EQ(loss.correct.item<double>(), exact.correct);
    EXPECT_TRUE(close(loss.entropy, {exact.entropy}, 1e-4, 1e-5 * exact.count));
  }
  Errors errors;
  for (const auto& [actual, expected] :
       {std::pair{loss.value, exact.value}, {loss.hard, exact.hard}, {loss.soft, exact.soft}}) {
    const double size = std::max(norm(expected), scale == Scale::tiny ? 1.0 : 0.0);
    keep_worst(errors.loss, ratio(distance(values(actual), expected), size));
  }
  const bool learns = std::ranges::any_of(inputs, needs_grad);
  EXPECT_EQ(loss.value.requires_grad(), learns);
  if (!learns || !loss.value.requires_grad()) return errors;

  for (const Tensor& x : inputs) {
    if (x.defined()) x.set_grad({});
  }
  loss.value.backward(call.upstream * boost);
  const auto gradients = inputs.size() == 1
                             ? std::vector{&exact.logits}
                             : std::vector{&exact.hidden, &exact.weight, &exact.bias};
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined()) continue;
    EXPECT_EQ(inputs[i].grad().defined(), inputs[i].requires_grad());
    if (!inputs[i].grad().defined()) continue;
    const Tensor actual = inputs[i].grad().to(Device::cpu()).to(DType::f64) / boost;
    const auto& [expected, terms] = *gradients[i];
    const Tensor untouched = from_vector(terms, actual.shape()) == 0;
    EXPECT_EQ(sum(where(untouched, abs(actual), 0)).item<double>(), 0) << "input " << i;
    keep_worst(errors.gradient, ratio(distance(values(actual), expected),
                                      norm(scale == Scale::tiny ? terms : expected)));
  }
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
