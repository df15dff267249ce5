#pragma once

#include "feed.h"

namespace distill {

/// Chooses --batch and --recompute so that a step fits the device, and refuses at once a run that
/// cannot. Call it before the models are loaded.
void plan_memory(Settings& settings, const Inputs& inputs, const Feed& feed);

}  // namespace distill
