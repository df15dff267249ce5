#include "report.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <cmath>

namespace compare {
namespace {

double difference(double a, double b) {
  return a == b ? 0 : std::abs(a - b) / std::max(std::abs(a), std::abs(b));
}

}  // namespace

std::vector<Agreement> Report::agreements() const {
  const bool narrow = size_of(settings.dtype) == 2;
  const auto losses = [&](const char* name) {
    return std::ranges::find(runs, name, &Run::name)->losses;
  };
  std::vector<Agreement> all;
  for (const auto& [name, reference] :
       {std::pair{"fused", "dense"}, {"chunked", "dense"}, {"topk_chunked", "topk_dense"}}) {
    const std::vector<double> a = losses(name), b = losses(reference);
    all.push_back({name, reference, difference(a.front(), b.front()),
                   difference(a.back(), b.back()), narrow ? 1e-4 : 1e-5, narrow ? 0.03 : 0.01});
  }
  return all;
}

bool Report::agreed() const { return std::ranges::all_of(agreements(), &Agreement::holds); }

std::string Report::table() const {
  std::string text =
      fmt::format("{:<13}{:>12}{:>12}{:>14}{:>10}{:>10}{:>14}\n", "method", "first loss",
                  "final loss", "held-out ppl", "ms/step", "peak MiB", "warm mallocs");
  for (const Run& run : runs) {
    if (run.name == "dense") text += '\n';
    text +=
        fmt::format("{:<13}{:>12.6f}{:>12.6f}{:>14.1f}{:>10.2f}{:>10.1f}{:>14}\n", run.name,
                    run.losses.front(), run.losses.back(), run.heldout_perplexity, run.ms_per_step,
                    static_cast<double>(run.peak_bytes) / (1 << 20), run.warm_allocations);
  }
  text += '\n';
  for (const Agreement& a : agreements()) {
    text += fmt::format(
        "{} {} {}: {:.1e} at the first step (limit {:.0e}), {:.1e} at the last (limit {:.0e})\n",
        a.name, a.holds() ? "agrees with" : "DISAGREES with", a.reference, a.first, a.first_limit,
        a.last, a.last_limit);
  }
  return text;
}

std::string Report::json() const {
  using Json = nlohmann::ordered_json;
  const fusel::LossOptions& objective = settings.objective;
  Json all{{"text", source},
           {"device", to_string(settings.device)},
           {"device_name", settings.device.name()},
           {"dtype", to_string(settings.dtype)},
           {"seed", settings.seed},
           {"vocab", vocab},
           {"steps", settings.steps},
           {"batch", settings.batch},
           {"width", settings.width},
           {"teacher_width", settings.teacher_width},
           {"divergence", to_string(objective.divergence)},
           {"beta", objective.beta},
           {"temperature", objective.temperature},
           {"soft_weight", objective.soft_weight},
           {"hard_weight", objective.hard_weight},
           {"top_k", settings.top_k},
           {"tail", to_string(settings.tail)},
           {"agreed", agreed()}};
  for (const Agreement& a : agreements()) {
    all["agreements"].push_back({{"name", a.name},
                                 {"reference", a.reference},
                                 {"first_difference", a.first},
                                 {"final_difference", a.last},
                                 {"holds", a.holds()}});
  }
  for (const Run& run : runs) {
    const bool is_reference = run.name == "teacher" || run.name == "labels_only";
    all[is_reference ? "references" : "methods"].push_back(
        {{"name", run.name},
         {"first_loss", run.losses.front()},
         {"final_loss", run.losses.back()},
         {"heldout_perplexity", run.heldout_perplexity},
         {"ms_per_step", run.ms_per_step},
         {"peak_bytes", run.peak_bytes},
         {"warm_allocations", run.warm_allocations},
         {"losses", run.losses}});
  }
  // A file's name need not be UTF-8.
  return all.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace compare
