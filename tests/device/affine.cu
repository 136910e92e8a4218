#include "tidegate/tests/device/affine_body.h"

TG_CUDA_ENTRY_POINT(tg_test_affine, tidegate::test::AffineParameters, tidegate::test::Affine)
