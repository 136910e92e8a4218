// Operators that need only some of a weight that is away: one expert, or a table's rows.
//
// If the weight could come back only by evicting something, and the pieces cost far less than all
// of it, they are read into a temporary and the weight stays away. So the spare room fills with
// whole weights, and the others move only in pieces, which are not cached.

#ifndef TIDEGATE_EMBED_TORCH_TOTAL_PIECES_H_
#define TIDEGATE_EMBED_TORCH_TOTAL_PIECES_H_

#include "tidegate/torch/total/operators.h"

namespace tidegate::pytorch::total {

// mm and addmm.
void RunProductInPieces(const Call& call, Next next);
// _grouped_mm, and transformers' fallback for it.
void RunGroupsInPieces(const Call& call, Next next);
// embedding, index_select and index.
void RunSelectionInPieces(const Call& call, Next next);

}  // namespace tidegate::pytorch::total

#endif  // TIDEGATE_EMBED_TORCH_TOTAL_PIECES_H_
