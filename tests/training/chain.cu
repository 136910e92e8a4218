#include "tidegate/tests/training/chain_body.h"

TG_CUDA_ENTRY_POINT(tg_test_chain, tidegate::test::ChainParameters, tidegate::test::Chain)
