// The `tidegate-training` executable, which holds the subcommands that need oneDNN.

#include "tidegate/tools/cli/main.h"
#include "tidegate/tools/training/throughput_command.h"
#include "tidegate/tools/training/train_command.h"

int main(int argc, char** argv) {
  namespace tools = tidegate::tools;
  return tools::Main(argc, argv, {.train = tools::RunTrain, .throughput = tools::RunThroughput});
}
