#include "tidegate/memory/kernels/convert_body.h"

TG_CUDA_ENTRY_POINT(tg_convert, tidegate::internal::ConvertParameters,
                    tidegate::internal::ConvertBody)
