// fusel-bench: times each loss, fused and dense, beside its floor.

#include "flags.h"
#include "measure.h"

#include <CLI/CLI.hpp>
#include <fmt/core.h>

namespace {

using namespace fusel;
using bench::Kind, bench::kind_names, bench::Workload;

/// One line a result, and then the knee of the sweep. Google Benchmark's own table has no room.
class Table : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context& /*context*/) override {
    fmt::print("{:<76}{:>9}{:>9}{:>7}{:>9}{:>9}{:>9}{:>9}{:>9}\n", "", "floor ms", "fused ms",
               "ratio", "MiB", "dense ms", "MiB", "loss err", "grad err");
    return true;
  }

  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      const std::string& name = run.run_name.function_name;
      const auto& found = run.counters;
      if (run.report_label.empty()) {
        fmt::print("{:<76}{:>9.2f} µs\n", name, run.GetAdjustedRealTime());
        continue;
      }
      const auto cell = [&](const char* key, const char* format, const std::string& part) {
        if (found.contains(key)) return fmt::format(fmt::runtime(format), found.at(key).value);
        const bool no_room =
            found.contains(part + "_out_of_memory") || found.contains("inputs_out_of_memory");
        return std::string(no_room ? "OOM" : "-");
      };
      fmt::print("{:<76}{:>9}{:>9}{:>7}{:>9}{:>9}{:>9}{:>9}{:>9}\n", name,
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

void describe_custom(CLI::App& app, Workload& w) {
  const auto choose = [&w](const std::string& name) {
    w.kind = static_cast<Kind>(std::ranges::find(kind_names, name) - kind_names.begin());
  };
  CLI::Option* kind =
      app.add_option_function<std::string>("--workload", choose,
                                           "Run one workload, as the flags below describe it")
          ->check(CLI::IsMember(std::vector<std::string>(kind_names.begin(), kind_names.end())));
  for (const auto& [flag, size] : {std::pair{"--rows", &w.rows},
                                   {"--vocab", &w.vocab},
                                   {"--hidden", &w.hidden},
                                   {"--teacher-hidden", &w.teacher_hidden},
                                   {"--top-k", &w.k},
                                   {"--chunk-rows", &w.chunk_rows}}) {
    app.add_option(flag, *size)->check(CLI::Range(1, 1 << 26))->capture_default_str()->needs(kind);
  }
  flags::add_choice(app, "--dtype", w.dtype, {DType::f32, DType::bf16, DType::f16}, "")
      ->needs(kind);
  flags::add_choice(app, "--divergence", w.divergence, all_divergences(),
                    "For the workloads with a top k or two heads")
      ->needs(kind);
  flags::add_choice(app, "--tail", w.tail, all_tails(), "")->needs(kind);
  app.add_option("--skipped", w.skipped, "The share of rows that are skipped")
      ->check(CLI::Range(0.0, 0.99))
      ->needs(kind);
  app.add_flag("--forward-only", w.forward_only)->needs(kind);
  app.add_flag("--unit-normal", w.unit_normal,
               "Draw a head's weights so that its logits reach several hundred")
      ->needs(kind);
  app.add_flag("--factor-outside", w.factor_outside,
               "Scale the losses of probs_logits afterwards, and not by soft_weight")
      ->needs(kind);
  app.add_flag("--overwrite", w.overwrite, "Let the gradient overwrite the logits")->needs(kind);
}

/// Without the sizes that its kind has no use for.
Workload trimmed(Workload w) {
  if (w.kind == Kind::select_head) {
    w.forward_only = true;
    return w;
  }
  if (w.kind != Kind::jsd_heads && w.kind != Kind::ce_head && w.kind != Kind::topk_head)
    w.hidden = 0;
  if (w.kind != Kind::topk_logits && w.kind != Kind::topk_head) w.k = 0;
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
  Workload custom{{}, DType::f32, 1024, 32000, 512, 1024, 64};
  flags::add_device(app, device);
  app.add_option("--group", group, "Only these of the standard workloads")
      ->check(CLI::IsMember({"target", "trainer", "sweep", "more"}));
  app.add_option("--repeats", settings.repeats)->check(CLI::Range(1, 10000))->capture_default_str();
  app.add_flag("--quick", settings.quick, "Leave out the dense method and the errors");
  describe_custom(app, custom);
  app.allow_extras();
  CLI11_PARSE(app, argc, argv);
  for (const std::string& extra : app.remaining()) {
    if (!extra.starts_with("--benchmark_")) throw Error("unknown argument " + extra);
  }
  benchmark::Initialize(&argc, argv);

  settings.device = flags::device_named(device);
  benchmark::AddCustomContext("device", to_string(settings.device));
  benchmark::AddCustomContext("device_name", settings.device.name());
  for (const Workload& w : app.count("--workload") > 0
                               ? std::vector{trimmed(custom)}
                               : bench::standard_workloads(settings.device)) {
    if (!group.empty() && w.group != group) continue;
    benchmark::RegisterBenchmark(w.name().c_str(), bench::measure, w, settings)
        ->UseManualTime()
        ->Iterations(1)
        ->Unit(benchmark::kMillisecond);
  }
  if (app.count("--workload") == 0 && group.empty()) bench::register_overheads(settings.device);
  fmt::print("{}\n", flags::describe(settings.device, device));
  Table table;
  return benchmark::RunSpecifiedBenchmarks(&table) > 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "fusel-bench: %s\n", error.what());
  return 2;
}
