# shellcheck shell=bash
# ./run fuzz [TARGET] [SECONDS]: runs each fuzzer, or the one named, until it finds a fault.

targets=(chunks checkpoints graphs)
seconds=600
for argument in "$@"; do
  if [[ $argument =~ ^[1-9][0-9]*$ ]]; then
    seconds=$argument
  elif [[ -d tests/fuzz/corpus/$argument/accepted ]]; then
    targets=("$argument")
  else
    echo "./run fuzz: '$argument' is not chunks, checkpoints, graphs or a number of seconds" >&2
    exit 2
  fi
done

# shellcheck source=scripts/sanitized.sh
source scripts/sanitized.sh
build_sanitized "${targets[@]/#/fuzz_}"

for target in "${targets[@]}"; do
  # The fuzzer adds to the first folder, so that a later run goes on from there.
  mkdir -p "$SANITIZED/corpus/$target" "$SANITIZED/findings"
  "$SANITIZED/bin/fuzz_$target" -max_total_time="$seconds" -max_len=8192 -timeout=20 \
    -close_fd_mask=2 -print_funcs=0 -artifact_prefix="$SANITIZED/findings/$target-" \
    "$SANITIZED/corpus/$target" "tests/fuzz/corpus/$target"
done
