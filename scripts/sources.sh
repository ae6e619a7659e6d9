# shellcheck shell=bash
# What the linters and formatters share: their installation, and the lists of source files.

install_packages clang-format-19 clang-tidy-22 git shellcheck
TOOLS=$CACHE_DIR/lint-tools
install_python_tools "$TOOLS" scripts/lint-requirements.txt

# Prints the files that match the patterns, committed or not.
sources() {
  local file
  git ls-files --cached --others --exclude-standard -- "$@" | while read -r file; do
    if [[ -f $file ]]; then echo "$file"; fi
  done
}

mapfile -t CLANG_FILES < <(sources '*.cc' '*.h' '*.c' '*.proto')
mapfile -t SHELL_FILES < <(sources run .ci/run '*.sh' 'deploy/debian/p*')
export CLANG_FILES SHELL_FILES
