#include "tidegate/tools/kernels/crc32_body.h"
#include "tidegate/tools/kernels/pattern_body.h"

TG_CUDA_ENTRY_POINT(tg_crc32, tidegate::tools::Crc32Parameters, tidegate::tools::Crc32Body)
TG_CUDA_ENTRY_POINT(tg_pattern, tidegate::tools::PatternParameters, tidegate::tools::PatternBody)
