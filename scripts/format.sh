# shellcheck shell=bash
# ./run format

# shellcheck source=scripts/sources.sh
source scripts/sources.sh

clang-format-19 -i "${CLANG_FILES[@]}"
"$TOOLS/bin/ruff" check --quiet --select I --fix .
"$TOOLS/bin/ruff" format --quiet .
