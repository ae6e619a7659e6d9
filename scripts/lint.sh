# shellcheck shell=bash
# ./run lint [FILE...]: the files or folders, if given, limit clang-tidy, which is the slow part.

install_packages "${BUILD_PACKAGES[@]}"
# shellcheck source=scripts/sources.sh
source scripts/sources.sh

clang-format-19 --dry-run --Werror "${CLANG_FILES[@]}"
shellcheck --external-sources "${SHELL_FILES[@]}"
"$TOOLS/bin/buf" lint
"$TOOLS/bin/buf" breaking --against proto/frozen.binpb
"$TOOLS/bin/ruff" check --quiet .
"$TOOLS/bin/ruff" format --quiet --check .
# shellcheck source=scripts/python.sh
source scripts/python.sh
install_python_environment
"$TOOLS/bin/mypy" --no-error-summary --python-executable "$VENV/bin/python"

# clang-tidy needs the generated headers, and the build's record of what includes what.
if (($# == 0)); then build; fi
"$TOOLS/bin/python" scripts/tidy.py --build build --cache "$CACHE_DIR/tidy" --jobs "$JOBS" "$@"
