#!/usr/bin/env bash
# Run a command that submits the job, and again if the job says that its input or a device was late.
set -uo pipefail

log=$(mktemp)
trap 'rm -f "$log"' EXIT
for tries_left in 2 1 0; do
  "$@" 2>&1 | tee "$log"
  code=${PIPESTATUS[0]}
  ((code && tries_left)) && grep -q '^Retryable: ' "$log" || exit "$code"
  sleep "${PAUSE_S:-600}"
done
