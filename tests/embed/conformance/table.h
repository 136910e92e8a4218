// The conformance suite for a tg_backend. Depend on this library, which has a main(), and define
// the function below. See docs/backend.md.

#ifndef TIDEGATE_TESTS_EMBED_CONFORMANCE_TABLE_H_
#define TIDEGATE_TESTS_EMBED_CONFORMANCE_TABLE_H_

#include "tidegate/tidegate.h"

#ifdef __cplusplus
extern "C" {
#endif

// Gives a table with streams, memory, `copy`, `fill` and `run_on_stream`. Each test asks for a new
// one, and calls its `close`.
// NOLINTNEXTLINE(modernize-redundant-void-arg,readability-identifier-naming): this is C.
tg_backend tg_backend_under_test(void);

#ifdef __cplusplus
}
#endif

#endif  // TIDEGATE_TESTS_EMBED_CONFORMANCE_TABLE_H_
