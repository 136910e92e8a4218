// The `tidegate` executable. It hands `train` and `throughput` over to `tidegate-training`.

#include "tidegate/tools/checkpoint/plan_command.h"
#include "tidegate/tools/checkpoint/stream_command.h"
#include "tidegate/tools/cli/main.h"
#include "tidegate/tools/replay/replay_command.h"

int main(int argc, char** argv) {
  namespace tools = tidegate::tools;
  return tools::Main(
      argc, argv, {.stream = tools::RunStream, .plan = tools::RunPlan, .replay = tools::RunReplay});
}
