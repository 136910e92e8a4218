#include "tidegate/training/kernels/adamw_body.h"

TG_CUDA_ENTRY_POINT(tg_adamw, tidegate::internal::AdamWParameters, tidegate::internal::AdamWBody)
TG_CUDA_ENTRY_POINT(tg_sum_squares, tidegate::internal::SumSquaresParameters,
                    tidegate::internal::SumSquaresBody)
