# shellcheck shell=bash
# ./dev abi: the Python package's ctypes declarations, which are generated from embed/tidegate.h.

ABI_MODULE=embed/python/tidegate/_abi.py

print_abi() {
  "$TOOLCHAIN/bin/python3" -IB "$ROOT/scripts/generate_abi.py" "$TOOLCHAIN/bin/clang-22" \
    "$ROOT/embed/tidegate.h" |
    "$TOOLCHAIN/bin/ruff" format --no-cache --stdin-filename="$ROOT/$ABI_MODULE"
}

write_abi() {
  local module
  module=$(print_abi)
  echo "$module" >"$ROOT/$ABI_MODULE"
}

check_abi() {
  print_abi | diff --unified "$ROOT/$ABI_MODULE" - && return
  echo "$ABI_MODULE is stale. Run ./dev abi." >&2
  return 1
}
