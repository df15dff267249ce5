#include "measure.h"

#if FUSEL_CUDA
#include <cuda_runtime_api.h>
#endif

#include <cmath>
#include <cstring>
#include <span>

namespace bench {
namespace {

using namespace fusel;
using Calls = std::vector<Call>;
using Work = std::function<void()>;

/// What no exact method can skip: a head's whole GEMMs, or a copy of the bytes that must move.
Work floor_of(const Workload& w, const Calls& calls, Device device) {
  if (const auto* student = std::get_if<Head>(&calls[0].student)) {
    const std::optional<Teacher>& given = calls[0].teacher;
    const Head* teacher = given ? std::get_if<Head>(&*given) : nullptr;
    return [=] {
      const NoGrad no_grad;
      if (teacher != nullptr) linear(teacher->hidden, teacher->weight);
      const Tensor logits = linear(student->hidden, student->weight);
      if (w.forward_only) return;
      matmul(logits, student->weight);
      if (!w.frozen) matmul(transpose(logits, 0, 1), student->hidden);
    };
  }
  const Int passes = 1 + Int{!w.forward_only} + Int{w.kind == Kind::probs_logits};
  const Tensor from = randn({passes * w.rows * w.vocab / 2}, w.dtype, device),
               to = empty_like(from);
  return [=, count = calls.size()] {
    const std::size_t bytes = from.numel() * size_of(w.dtype);
    for (std::size_t i = 0; i < count; ++i) {
      if (device.is_cpu()) std::memcpy(to.data_ptr(), from.data_ptr(), bytes);
#if FUSEL_CUDA
      if (device.is_cuda())
        cudaMemcpyAsync(to.data_ptr(), from.data_ptr(), bytes, cudaMemcpyDefault);
#endif
    }
  };
}

/// A training step's loss, in three parts of which the first is not timed.
class Step {
 public:
  Step(const Calls& calls, Method method) : given_(calls), calls_(calls) {
    for (Call& call : calls_) call.options.method = method;
  }

  void prepare() {
    for (std::size_t i = 0; i < calls_.size(); ++i) {
      for (const Tensor& x : calls_[i].leaves()) x.set_grad({});
      if (!calls_[i].options.overwrite_logits) continue;
      calls_[i].student = given_[i].leaves()[0].detach().clone().requires_grad_();
    }
  }

  void forward() {
    for (const Call& call : calls_) {
      const Tensor value = call.factor == 1 ? call().value : call().value * call.factor;
      total_ = &call == calls_.data() ? value : total_ + value;
    }
  }

  void backward() {
    if (total_.requires_grad()) std::exchange(total_, {}).backward();
  }

  const Call& first() const { return calls_[0]; }

 private:
  const Calls& given_;
  Calls calls_;
  Tensor total_;
};

struct Times {
  std::vector<double> floor, forward, backward, both;
  double peak_mib = 0;
};

double percentile(std::vector<double> times, double share) {
  std::ranges::sort(times);
  return times[std::lround(share * static_cast<double>(times.size() - 1))];
}

/// The floor and the step take turns, so that a drift of the clocks meets both. The host queues
/// ahead, as it does in training.
Times time(Step& step, const Work& floor, int repeats, Device device) {
  constexpr int warm_ups = 2;
  Times times;
  std::vector<std::vector<Event>> marks(repeats + warm_ups);
  for (std::vector<Event>& at : marks) {
    const auto mark = [&] { at.emplace_back(current_stream(device)); };
    step.prepare();
    mark();
    floor();
    mark();
    const std::size_t before = memory_stats(device).allocated_bytes;
    reset_peak_memory(device);
    step.forward();
    mark();
    step.backward();
    mark();
    times.peak_mib =
        static_cast<double>(memory_stats(device).peak_allocated_bytes - before) / (1 << 20);
  }
  synchronize(device);
  for (const std::vector<Event>& at : std::span(marks).subspan(warm_ups)) {
    times.floor.push_back(elapsed_ms(at[0], at[1]));
    times.forward.push_back(elapsed_ms(at[1], at[2]));
    times.backward.push_back(elapsed_ms(at[2], at[3]));
    times.both.push_back(elapsed_ms(at[1], at[3]));
  }
  return times;
}

struct Errors {
  double loss = 0, gradient = 0;
};

/// Of a call whose leaves hold their gradients, against the dense method in f64, which takes the
/// rows a few at a time. `given` has the same inputs, which `timed` may have overwritten.
Errors errors_of(const Call& timed, Call given) {
  const auto wide = [](const Tensor& x) {
    return x.detach().to(DType::f64).requires_grad_(x.requires_grad());
  };
  const auto squares = [](const Tensor& x) { return sum(x * x).item<double>(); };
  given.options.overwrite_logits = false;
  const std::vector<Tensor> inputs = given.leaves(), got = timed.leaves();
  const Loss loss = [&] {
    const NoGrad no_grad;
    return given();
  }();
  const Tensor weight = inputs.size() > 1 ? wide(inputs[1]) : Tensor{};
  const Head* teacher_head = given.teacher ? std::get_if<Head>(&*given.teacher) : nullptr;
  const Tensor teacher_weight = teacher_head != nullptr ? wide(teacher_head->weight) : Tensor{};

  const Int ahead = given.options.shift ? 1 : 0, rows = inputs[0].size(0) - ahead, step = 1024;
  double exact = 0, off = 0, size = 0;
  for (Int first = 0; first < rows; first += step) {
    const auto part = [&](const Tensor& x, Int shift = 0) {
      return x.defined() ? narrow(x, 0, first + shift, std::min(step, rows - first)) : x;
    };
    Call call = given;
    const Tensor x = wide(part(inputs[0]));
    if (auto* head = std::get_if<Head>(&call.student)) {
      std::tie(head->hidden, head->weight) = std::tie(x, weight);
    } else {
      call.student = x;
    }
    if (teacher_head != nullptr) {
      call.teacher = Head{wide(part(teacher_head->hidden)), teacher_weight};
    } else if (const auto* top = given.teacher ? std::get_if<TopK>(&*given.teacher) : nullptr) {
      call.teacher = TopK{part(top->ids), part(top->logprobs), top->tail};
    } else if (given.teacher) {
      call.teacher = Probs{part(std::get<Probs>(*given.teacher).values)};
    }
    LossOptions& o = call.options;
    o.labels = part(o.labels, ahead);
    o.weights = part(o.weights, ahead);
    o.shift = false;
    o.divisor = loss.weight_sum.item<double>();
    o.method = Method::dense;
    const Tensor value = call().value;
    exact += value.item<double>();
    if (!x.requires_grad()) continue;
    (value * given.factor).backward();
    off += squares(part(got[0].grad()) - x.grad());
    size += squares(x.grad());
  }
  Errors errors{std::abs(loss.value.item<double>() / exact - 1),
                size > 0 ? std::sqrt(off / size) : 0};
  if (weight.defined() && weight.requires_grad()) {
    errors.gradient = std::max(errors.gradient, std::sqrt(squares(got[1].grad() - weight.grad()) /
                                                          squares(weight.grad())));
  }
  return errors;
}

/// The largest difference between a row's sparse loss and its dense one, over 100 seeds.
double sparse_against_dense(Workload w, Device device) {
  const NoGrad no_grad;
  w.rows = std::min<Int>(w.rows, 64);
  double largest = 0;
  for (int seed = 0; seed < 100; ++seed) {
    manual_seed(seed);
    Call call = draw(w, device)[0];
    call.options.reduction = Reduction::none;
    const Tensor sparse = call().value;
    call.options.method = Method::dense;
    largest = std::max(largest, max(abs(sparse - call().value)).item<double>());
  }
  return largest;
}

void run(benchmark::State& state, const Workload& w, const Settings& settings) {
  benchmark::UserCounters& report = state.counters;
  // Running out of memory is a result too.
  const auto attempt = [&](const std::string& what, const Work& work) {
    try {
      work();
      return true;
    } catch (const OutOfMemory&) {
      report[what + "_out_of_memory"] = 1;
      return false;
    }
  };
  manual_seed(0);
  Calls calls;
  if (!attempt("inputs", [&] { calls = draw(w, settings.device); })) return;
  Work floor;
  if (!attempt("floor", [&] { (floor = floor_of(w, calls, settings.device))(); })) floor = [] {};

  attempt("fused", [&] {
    Step step(calls, Method::fused);
    const Times times = time(step, floor, settings.repeats, settings.device);
    for (const auto& [name, all] : {std::pair{"fused", times.both},
                                    {"forward", times.forward},
                                    {"backward", times.backward}}) {
      report[name + std::string("_ms")] = percentile(all, 0.5);
      report[name + std::string("_p20_ms")] = percentile(all, 0.2);
      report[name + std::string("_p80_ms")] = percentile(all, 0.8);
    }
    state.SetIterationTime(report["fused_ms"] / 1000);
    report["fused_mib"] = times.peak_mib;
    if (!report.contains("floor_out_of_memory")) {
      report["floor_ms"] = percentile(times.floor, 0.5);
      report["ratio"] = report["fused_ms"] / report["floor_ms"];
    }
    if (settings.quick) return;
    attempt("errors", [&] {
      const Errors errors = errors_of(step.first(), calls[0]);
      report["loss_error"] = errors.loss;
      if (!w.forward_only) report["gradient_error"] = errors.gradient;
      if (w.kind == Kind::topk_logits)
        report["largest_difference"] = sparse_against_dense(w, settings.device);
    });
  });
  if (settings.quick) return;
  attempt("dense", [&] {
    Step step(calls, Method::dense);
    const Times times = time(step, [] {}, std::min(settings.repeats, 3), settings.device);
    report["dense_ms"] = percentile(times.both, 0.5);
    report["dense_mib"] = times.peak_mib;
  });
}

}  // namespace

void measure(benchmark::State& state, const Workload& w, const Settings& settings) {
  // With the name, these let peers.py draw the same workload.
  state.SetLabel(w.group);
  for (const auto& [name, size] : {std::pair{"rows", w.rows},
                                   {"vocab", w.vocab},
                                   {"hidden", w.hidden},
                                   {"teacher_hidden", w.teacher_hidden},
                                   {"k", w.k},
                                   {"chunk_rows", w.chunk_rows}}) {
    state.counters[name] = static_cast<double>(size);
  }
  state.counters["skipped"] = w.skipped;
  while (state.KeepRunning()) run(state, w, settings);
  empty_cache(settings.device);
}

}  // namespace bench
