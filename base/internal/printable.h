// Makes arbitrary bytes safe to print on a terminal. Thread-safe.

#ifndef TIDEGATE_BASE_INTERNAL_PRINTABLE_H_
#define TIDEGATE_BASE_INTERNAL_PRINTABLE_H_

#include <string>
#include <string_view>

namespace tidegate::internal {

// Escapes, as \x1b, control characters, marks that reorder text, and bytes that are not UTF-8.
std::string Printable(std::string_view text);

}  // namespace tidegate::internal

#endif  // TIDEGATE_BASE_INTERNAL_PRINTABLE_H_
