#!/bin/sh
# Every static check. Takes the Python environment that has ruff and mypy.
set -eu
bin="$1/bin"

"$bin/python" scripts/check_includes.py
"$bin/ruff" check
"$bin/ruff" format --check
"$bin/mypy"
git ls-files '*.h' '*.cpp' '*.cuh' '*.cu' | xargs clang-format-19 --dry-run --Werror

# clang-tidy cannot read this CUDA; for .cu files, nvcc's warnings are errors in CI instead.
cmake --preset lint --log-level=WARNING
run-clang-tidy-19 -quiet -p build/lint -j "$(nproc)" -extra-arg=-Wno-unknown-warning-option '\.(cpp|cxx)$'
