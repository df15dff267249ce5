// fusel-bench: times each loss, fused and dense, beside its floor.

#include "measure.h"

#include <CLI/CLI.hpp>
#include <fmt/core.h>

namespace {

using namespace fusel;
using bench::Workload;

/// One line a result, and then the knee of the sweep. Google Benchmark's own table has no room.
class Table : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context& /*context*/) override {
    fmt::print("{:<52}{:>9}{:>9}{:>7}{:>9}{:>9}{:>9}{:>9}{:>9}\n", "", "floor ms", "fused ms",
               "ratio", "MiB", "dense ms", "MiB", "loss err", "grad err");
    return true;
  }

  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      const std::string& name = run.run_name.function_name;
      const auto& found = run.counters;
      if (run.report_label.empty()) {
        fmt::print("{:<52}{:>9.2f} µs\n", name, run.GetAdjustedRealTime());
        continue;
      }
      const auto cell = [&](const char* key, const char* format, const std::string& part) {
        if (found.contains(key)) return fmt::format(fmt::runtime(format), found.at(key).value);
        return std::string(found.contains(part + "_out_of_memory") ||
                                   found.contains("inputs_out_of_memory")
                               ? "OOM"
                               : "-");
      };
      fmt::print("{:<52}{:>9}{:>9}{:>7}{:>9}{:>9}{:>9}{:>9}{:>9}\n", name,
                 cell("floor_ms", "{:.3f}", "floor"), cell("fused_ms", "{:.3f}", "fused"),
                 cell("ratio", "{:.3f}", ""), cell("fused_mib", "{:.1f}", ""),
                 cell("dense_ms", "{:.2f}", "dense"), cell("dense_mib", "{:.0f}", ""),
                 cell("loss_error", "{:.1e}", "errors"), cell("gradient_error", "{:.1e}", ""));
      std::fflush(stdout);
      if (run.report_label == "sweep" && found.contains("fused_ms"))
        sweep_.emplace_back(name, found.at("fused_ms"));
    }
  }

  void Finalize() override {
    if (sweep_.empty()) return;
    const double best = std::ranges::min(sweep_, {}, &Point::second).second;
    const auto knee =
        std::ranges::find_if(sweep_, [=](const Point& p) { return p.second <= 1.5 * best; });
    fmt::print("The knee, the smallest chunk within 50% of the best time: {}\n", knee->first);
  }

 private:
  using Point = std::pair<std::string, double>;
  std::vector<Point> sweep_;
};

template <class T>
CLI::CheckedTransformer one_of(std::initializer_list<T> choices) {
  std::map<std::string, T> names;
  for (const T choice : choices) names[to_string(choice)] = choice;
  return CLI::CheckedTransformer(names);
}

void describe_custom(CLI::App& app, Workload& w) {
  CLI::Option* kind =
      app.add_option("--workload", w.kind, "Run one of A to F, as the flags below describe it")
          ->check(CLI::IsMember({"A", "B", "C", "D", "E", "F"}));
  for (const auto& [flag, size] : {std::pair{"--rows", &w.rows},
                                   {"--vocab", &w.vocab},
                                   {"--hidden", &w.hidden},
                                   {"--teacher-hidden", &w.teacher_hidden},
                                   {"--top-k", &w.k},
                                   {"--chunk-rows", &w.chunk_rows}}) {
    app.add_option(flag, *size)->check(CLI::Range(1, 1 << 26))->capture_default_str()->needs(kind);
  }
  app.add_option("--dtype", w.dtype)
      ->transform(one_of({DType::f32, DType::bf16, DType::f16}))
      ->needs(kind);
  app.add_option("--divergence", w.divergence, "Of A, B and F")
      ->transform(one_of({Divergence::cross_entropy, Divergence::forward_kl, Divergence::reverse_kl,
                          Divergence::jsd}))
      ->needs(kind);
  app.add_option("--tail", w.tail)
      ->transform(
          one_of({Tail::bucket, Tail::drop, Tail::renormalize_teacher, Tail::renormalize_both}))
      ->needs(kind);
  app.add_option("--skipped", w.skipped, "The share of rows")
      ->check(CLI::Range(0.0, 0.99))
      ->needs(kind);
  app.add_flag("--forward-only", w.forward_only)->needs(kind);
  app.add_flag("--unit-normal", w.unit_normal, "A head's weights, for logits of several hundred")
      ->needs(kind);
  app.add_flag("--factor-outside", w.factor_outside, "Of C's losses, and not in soft_weight")
      ->needs(kind);
  app.add_flag("--overwrite", w.overwrite, "The logits")->needs(kind);
}

/// Without the sizes that its kind has no use for.
Workload trimmed(Workload w) {
  if (w.kind != 'B' && w.kind != 'E' && w.kind != 'F') w.hidden = 0;
  if (w.kind != 'A' && w.kind != 'F') w.k = 0;
  return w;
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app(
      "Times each loss, fused and dense, beside its floor. Google Benchmark's flags work too:\n"
      "--benchmark_filter=REGEX chooses by name, and --benchmark_out=FILE writes JSON.",
      "fusel-bench");
  bench::Settings settings;
  std::string device, group;
  Workload custom{0, DType::f32, 1024, 32000, 512, 1024, 64};
  app.add_option("--device", device, "Default: cuda if there is a GPU")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  app.add_option("--group", group, "Only these of the standard workloads")
      ->check(CLI::IsMember({"target", "sweep", "more"}));
  app.add_option("--repeats", settings.repeats)->check(CLI::Range(1, 10000))->capture_default_str();
  app.add_flag("--quick", settings.quick, "Leave out the dense method and the errors");
  describe_custom(app, custom);
  app.allow_extras();
  CLI11_PARSE(app, argc, argv);
  for (const std::string& extra : app.remaining()) {
    if (!extra.starts_with("--benchmark_")) throw Error("unknown argument " + extra);
  }
  benchmark::Initialize(&argc, argv);

  settings.device = device.empty()     ? Device::best()
                    : device == "cuda" ? Device::cuda()
                                       : Device::cpu();
  benchmark::AddCustomContext("device", to_string(settings.device));
  benchmark::AddCustomContext("device_name", settings.device.name());
  for (const Workload& w : custom.kind != 0 ? std::vector{trimmed(custom)}
                                            : bench::standard_workloads(settings.device)) {
    if (!group.empty() && w.group != group) continue;
    benchmark::RegisterBenchmark(w.name().c_str(), bench::measure, w, settings)
        ->UseManualTime()
        ->Iterations(1)
        ->Unit(benchmark::kMillisecond);
  }
  if (custom.kind == 0 && group.empty()) bench::register_overheads(settings.device);
  fmt::print("{}\n", settings.device.name());
  Table table;
  return benchmark::RunSpecifiedBenchmarks(&table) > 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "fusel-bench: %s\n", error.what());
  return 2;
}
