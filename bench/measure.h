#pragma once

#include "workloads.h"

#include <benchmark/benchmark.h>

namespace bench {

struct Settings {
  fusel::Device device;
  int repeats = 15;
  bool quick = false;  // leave out the dense method and the errors
};

/// Times a workload beside its floor and the dense method, and reports through the counters.
void measure(benchmark::State& state, const Workload& w, const Settings& settings);

/// The allocator beside CUDA's own, and the tape.
void register_overheads(fusel::Device device);

}  // namespace bench
