// The variants that `tidegate throughput` compares. Each start opens its own runtime or loader.

#ifndef TIDEGATE_TOOLS_TRAINING_THROUGHPUT_VARIANTS_H_
#define TIDEGATE_TOOLS_TRAINING_THROUGHPUT_VARIANTS_H_

#include "tidegate/memory/pinned_arena.h"
#include "tidegate/tools/training/config.h"
#include "tidegate/tools/training/session.h"
#include "tidegate/training/throughput.h"

namespace tidegate::tools {

// Everything is resident, whatever budget and placements were asked for.
ThroughputVariant EagerVariant(Config config, SessionOptions options);
ThroughputVariant OffloadedVariant(Config config, SessionOptions options);
// Reads the model's config.json for its vocabulary, but no weights.
ThroughputVariant LoaderOnlyVariant(Config config, PinnedArena arena);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_TRAINING_THROUGHPUT_VARIANTS_H_
