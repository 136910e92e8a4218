#include "tidegate/training/kernels/adamw_body.h"

using tidegate::internal::Batch;

TG_CUDA_ENTRY_POINT(tg_adamw, Batch<tidegate::internal::AdamWParameters>,
                    tidegate::internal::AdamWBatchBody)
TG_CUDA_ENTRY_POINT(tg_sum_squares, Batch<tidegate::internal::SumSquaresParameters>,
                    tidegate::internal::SumSquaresBatchBody)
