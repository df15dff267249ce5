#include <fusel/losses/detail/problem.h>
#include <fusel/losses/kernels/bookkeeping.h>
#include <fusel/losses/kernels/math/divergences.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/tensor/backend/launch.h>
#include <fusel/tensor/factories.h>

namespace fusel::losses {
namespace {

constexpr Index max_vocab = 1 << 24;  // columns are counted in f32
constexpr Index max_rows = 1 << 26;   // a launch has up to 16 blocks for each

void require(const char* op, bool holds, const char* name, const char* rule, double value) {
  if (!holds) fail("{}: {} must be {}, but is {}", op, name, rule, value);
}

/// Numbers must survive the conversion to f32.
bool is_finite(double x) { return std::abs(x) <= 1e30; }
bool is_positive(double x) { return x >= 1e-30 && x <= 1e30; }

void check_options(const char* op, const LossOptions& o) {
  require(op, o.beta >= 0 && o.beta <= 1, "beta", "in [0, 1]", o.beta);
  require(op, is_positive(o.temperature), "temperature", "positive and finite", o.temperature);
  require(op, is_finite(o.soft_weight), "soft_weight", "finite", o.soft_weight);
  require(op, is_finite(o.hard_weight), "hard_weight", "finite", o.hard_weight);
  require(op, o.label_smoothing >= 0 && o.label_smoothing <= 1, "label_smoothing", "in [0, 1]",
          o.label_smoothing);
  require(op, o.z_loss >= 0 && is_finite(o.z_loss), "z_loss", "finite and not negative", o.z_loss);
  require(op, is_positive(o.divisor.value_or(1)), "divisor", "positive and finite",
          o.divisor.value_or(1));
  if (o.chunk_rows && *o.chunk_rows < 1) {
    fail("{}: chunk_rows must be at least 1, but is {}", op, *o.chunk_rows);
  }
  if (o.divisor && o.reduction != Reduction::mean) {
    fail("{}: divisor is {}, but only the reduction mean divides", op, *o.divisor);
  }
  if (o.hard_weight != 0 && !o.labels.defined()) {
    fail("{}: hard_weight is {}, but there are no labels", op, o.hard_weight);
  }
  if (o.hard_weight == 0 && (o.label_smoothing != 0 || o.z_loss != 0)) {
    fail("{}: label_smoothing {} and z_loss {} belong to the hard term, but hard_weight is 0", op,
         o.label_smoothing, o.z_loss);
  }
}

Divergence effective_divergence(const LossOptions& o) {
  if (o.divergence != Divergence::jsd || (o.beta > 0 && o.beta < 1)) return o.divergence;
  return o.beta == 0 ? Divergence::forward_kl : Divergence::reverse_kl;
}

Side plain_side(const char* op, const Tensor& values, const std::string& name) {
  require_floating(op, values, name.c_str());
  if (values.dim() == 0) fail("{}: {} has shape [], but needs a last dimension", op, name);
  return {values};
}

Side head_side(const char* op, const Head& head, const std::string& owner) {
  const std::string hidden = owner + " hidden", weight = owner + " weight", bias = owner + " bias";
  plain_side(op, head.hidden, hidden);
  require_alike(op, head.hidden, hidden.c_str(), head.weight, weight.c_str());
  if (head.weight.dim() != 2 || head.weight.size(1) != head.hidden.size(-1)) {
    fail("{}: {} {} and weight {} must be [..., H] and [V, H]", op, hidden, head.hidden.shape(),
         head.weight.shape());
  }
  if (head.bias.defined()) {
    require_floating(op, head.bias, bias.c_str());
    require_same_device(op, head.hidden, hidden.c_str(), head.bias, bias.c_str());
    require_shape(op, head.bias, bias.c_str(), {head.weight.size(0)});
  }
  require(op, is_positive(std::abs(head.scale)), "a head's scale", "finite and not 0", head.scale);
  require(op, head.softcap == 0 || is_positive(head.softcap), "a head's softcap",
          "finite and not negative", head.softcap);
  return {head.hidden, head.weight, head.bias, head.scale, head.softcap};
}

Shape batch_of(const Tensor& x) { return x.shape().without(x.dim() - 1); }

/// Requires that x is on the student's device and that `rows` are the student's.
void require_rows(const Problem& p, const Tensor& x, const char* name, const Shape& rows) {
  require_same_device(p.op, p.student.values, "the student", x, name);
  if (rows == p.batch) return;
  fail("{}: {} has shape {}, but the student's rows are {}", p.op, name, x.shape(), p.batch);
}

void take_top_k(Problem& p, const TopK& top) {
  p.teacher = plain_side(p.op, top.logprobs, "TopK logprobs");
  require_integer(p.op, top.ids, "TopK ids");
  require_same_device(p.op, top.logprobs, "TopK logprobs", top.ids, "TopK ids");
  require_shape(p.op, top.ids, "TopK ids", top.logprobs.shape());
  if (top.ids.size(-1) > max_top_k) {
    fail("{}: TopK has K = {}, but the limit is {}", p.op, top.ids.size(-1), max_top_k);
  }
  if (!kernels::takes_any_mass(p.objective.divergence) &&
      (top.tail == Tail::drop || top.tail == Tail::renormalize_teacher)) {
    fail("{}: the divergence {} does not allow the tail {}; use bucket or renormalize_both", p.op,
         p.objective.divergence, top.tail);
  }
  if (top.tail_logprob.defined()) {
    require_floating(p.op, top.tail_logprob, "TopK tail_logprob");
    require_rows(p, top.tail_logprob, "TopK tail_logprob", top.tail_logprob.shape());
    p.tail_logprob =
        alias(top.tail_logprob, p.batch.appending(1), top.tail_logprob.strides().appending(1));
  }
  p.ids = top.ids;
  p.objective.tail = top.tail;
  p.target = Target::top_k;
}

void take_teacher(Problem& p, const Teacher& teacher) {
  p.target = Target::logits;
  if (const auto* top = std::get_if<TopK>(&teacher)) {
    take_top_k(p, *top);
  } else if (const auto* probs = std::get_if<Probs>(&teacher)) {
    p.teacher = plain_side(p.op, probs->values, "Probs values");
    p.target = Target::probs;
  } else if (const auto* head = std::get_if<Head>(&teacher)) {
    p.teacher = head_side(p.op, *head, "the teacher's");
  } else {
    p.teacher = plain_side(p.op, std::get<Tensor>(teacher), "the teacher's logits");
  }
  require_rows(p, p.teacher.values, "the teacher", batch_of(p.teacher.values));
  for (Tensor* x : {&p.teacher.values, &p.teacher.weight, &p.teacher.bias}) {
    if (!x->defined()) continue;
    *x = x->detach();
    // A product in less would cost an f64 student its precision.
    if (p.teacher.is_head() && p.compute == DType::f64) *x = x->to(DType::f64);
  }
}

Index vocabulary(const Problem& p, std::optional<Index> given) {
  const Index own = p.student.width();
  const Index other =
      p.target == Target::logits || p.target == Target::probs ? p.teacher.width() : own;
  if (!given && own != other) {
    fail(
        "{}: the student has {} columns but the teacher has {}; set vocab_size to those that count",
        p.op, own, other);
  }
  if (given && (*given < 1 || *given > std::min(own, other))) {
    fail("{}: vocab_size is {}, but must be in [1, {}]", p.op, *given, std::min(own, other));
  }
  const Index vocab = given.value_or(own);
  if (vocab < 1 || vocab > max_vocab) {
    fail("{}: the vocabulary has {} columns, but must have 1 to {}", p.op, vocab, max_vocab);
  }
  p.batch.appending(own).numel();  // throws if the logits' size overflows
  if (p.rows > max_rows) fail("{}: there are {} rows, but the limit is {}", p.op, p.rows, max_rows);
  return vocab;
}

Plan make_plan(const Problem& p, const LossOptions& o) {
  Tensor labels = o.labels, weights = o.weights;
  if (labels.defined()) {
    require_integer(p.op, labels, "labels");
    require_rows(p, labels, "labels", labels.shape());
    labels = packed(labels);
  }
  if (weights.defined()) {
    require_rows(p, weights, "weights", weights.shape());
    weights = packed(weights);
  }
  // Two allocations and not five, as each costs microseconds where the memory is PyTorch's.
  const Tensor rows = empty({2 * p.rows + 1}, DType::i64, p.device),
               sums = empty({2}, DType::i64, p.device);
  const auto part = [](const Tensor& whole, Index first, const Shape& shape, DType dtype) {
    return TensorImpl::make(
        {impl(whole).storage, shape, contiguous_strides(shape), first * 8 / size_of(dtype), dtype});
  };
  Plan plan{part(rows, 0, {p.rows}, DType::i64), part(rows, p.rows, {p.rows}, p.compute),
            part(rows, 2 * p.rows, {}, p.compute), part(sums, 0, {}, DType::i64),
            part(sums, 1, {}, p.compute)};
  const Index length = p.batch.empty() ? 1 : p.batch[p.batch.size() - 1];
  const kernels::PlanRows kernel{
      .labels = span(labels),
      .weights = span(weights),
      .ignore_index = o.ignore_index,
      .vocab = p.vocab,
      .shifted_length = o.shift ? length : 0,
      .mean = o.reduction == Reduction::mean,
      .divisor = o.divisor.value_or(0),
      .fault = kernels::alarm(p.device, p.op,
                              "labels has {:.0f}, which is neither in [0, {}) nor ignore_index"),
      .weight_fault =
          kernels::alarm(p.device, p.op, "weights has {}, but must be finite and not negative"),
      .row_labels = static_cast<Index*>(plan.labels.data_ptr()),
      .row_weights = span(plan.weights),
      .count = span(plan.count),
      .weight_sum = span(plan.weight_sum),
      .scale = span(plan.scale)};
  launch(p.device, {1, p.rows, p.compute}, kernel);
  return plan;
}

}  // namespace

Problem make_problem(const char* op, const Student& student, const Teacher* teacher,
                     const LossOptions& o) {
  check_options(op, o);
  Problem p{};
  p.op = op;
  p.objective = {effective_divergence(o), Tail::bucket,  o.beta,
                 1 / o.temperature,       o.soft_weight, o.hard_weight,
                 o.label_smoothing,       o.z_loss,      o.metrics};
  p.reduction = o.reduction;
  p.divisor = o.divisor;
  p.chunk_rows = o.chunk_rows;
  p.overwrite_logits = o.overwrite_logits;

  const auto* head = std::get_if<Head>(&student);
  p.student = head != nullptr ? head_side(op, *head, "the student's")
                              : plain_side(op, std::get<Tensor>(student), "the student's logits");
  p.batch = batch_of(p.student.values);
  p.rows = p.batch.numel();
  p.device = p.student.values.device();
  p.compute = compute_dtype(p.student.values.dtype());

  if (teacher != nullptr) take_teacher(p, *teacher);
  p.vocab = vocabulary(p, o.vocab_size);
  p.vocab_given = o.vocab_size.has_value();
  if (o.soft_weight == 0 || (p.target == Target::top_k && p.ids.size(-1) == 0)) {
    p.target = Target::none;
    p.teacher = {};
    p.ids = p.tail_logprob = {};
  }
  p.plan = make_plan(p, o);
  return p;
}

kernels::Rows rows_of(Tensor& x, bool of_chunk) {
  if (!x.defined()) return {};
  const Shape strides = x.strides().without(x.dim() - 1);
  const kernels::Layout runs = make_layout(batch_of(x), {&strides, 1});
  if (runs.rank > 2) return rows_of(x = copy_of(x), of_chunk);
  return {.base = {x.data_ptr(), x.dtype(), x.stride(-1)},
          .row_stride = runs.strides[0][0],
          .length = runs.rank == 2 ? runs.sizes[0] : 0,
          .sequence_stride = runs.strides[0][1],
          .of_chunk = of_chunk};
}

kernels::TopKView top_k_view(Problem& p) {
  if (p.target != Target::top_k) return {};
  return {.ids = rows_of(p.ids),
          .logprobs = rows_of(p.teacher.values),
          .tail_logprob = rows_of(p.tail_logprob),
          .k = static_cast<int>(p.ids.size(-1)),
          .vocab = p.vocab,
          .cut = p.vocab_given,
          .fault = kernels::alarm(p.device, p.op,
                                  "TopK ids has {:.0f}, which is neither in [0, {}) nor -1")};
}

}  // namespace fusel::losses
