#!/usr/bin/env bash
# The real NumPy, in the toolchain's Python, through the shared library.
exec "$TIDEGATE_TOOLCHAIN/bin/python" -I -B "$1" "$2" numpy
