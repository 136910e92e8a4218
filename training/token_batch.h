// Token ids for one forward pass of a language model: what a loader gives and a model takes.
//
// It owns nothing and is cheap to copy. Any thread may read it while its memory lasts.

#ifndef TIDEGATE_TRAINING_TOKEN_BATCH_H_
#define TIDEGATE_TRAINING_TOKEN_BATCH_H_

#include <cstdint>

namespace tidegate {

// Both arrays are rows x length, row after row, in host memory. A label of -1 is padding, which is
// left out of the loss, and its input is 0.
struct TokenBatch {
  int rows = 0;
  int length = 0;
  const int32_t* inputs;
  const int32_t* labels;
};

}  // namespace tidegate

#endif  // TIDEGATE_TRAINING_TOKEN_BATCH_H_
