#!/usr/bin/env bash
# Run a copy of the suspended RayJob to its end. Arguments are more flags for jobs/score.py.
# Exits with the job's own code, except: 1 if the input or a device was late, so that the schedule
# tries again, and 4 if someone stopped or deleted the run.
set -euo pipefail

# The name is the lock: Kubernetes allows one RayJob of each name.
run=${RUN_NAME:-silvic-ray-run}

kube() { kubectl --namespace "${NAMESPACE:-silvic-ray}" "$@"; }
field() { kube get rayjob "$run" --ignore-not-found --output "jsonpath=$1"; }
has_ended() { [[ $1 =~ ^(Complete|Failed|ValidationFailed)\  ]]; }
fail() { echo "Error: $2" >&2; exit "$1"; }

[[ $run != silvic-ray ]] || fail 2 "silvic-ray is the template; choose another RUN_NAME"
entrypoint=$(kube get rayjob silvic-ray --output 'jsonpath={.spec.entrypoint}')
# A later --date among the arguments overrides this one.
entrypoint+=$(printf ' %q' --date "$(date -u +%F)" "$@")

earlier=$(field '{.status.jobDeploymentStatus} {.spec.entrypoint}')
if [[ -n $earlier ]] && ! has_ended "$earlier"; then
  [[ ${earlier#* } == "$entrypoint" ]] ||
    fail 1 "RayJob $run is busy with another command; let it finish, or delete it"
  echo "Following RayJob $run, which has already begun"
else
  # In the foreground, so that the old pods are gone before new ones start.
  [[ -z $earlier ]] || kube delete rayjob "$run" --cascade=foreground --ignore-not-found
  escaped=${entrypoint//\\/\\\\}
  kube patch rayjob silvic-ray --dry-run=client --output json --type json --patch '[
    {"op": "replace", "path": "/metadata", "value": {"name": "'"$run"'"}},
    {"op": "replace", "path": "/spec/suspend", "value": false},
    {"op": "replace", "path": "/spec/entrypoint", "value": "'"${escaped//\"/\\\"}"'"}
  ]' | kube create --filename -
fi

while true; do
  # A passing fault of the API server says nothing about the run.
  if state=$(field '{.status.jobDeploymentStatus} {.status.jobStatus} {.status.message}'); then
    [[ -n $state ]] || fail 4 "RayJob $run was deleted"
    if has_ended "$state"; then break; fi
  fi
  sleep "${POLL_S:-15}"
done

echo "$state"
case $state in
  "Complete SUCCEEDED"*) exit 0 ;;
  "Complete STOPPED"*) exit 4 ;;
  ValidationFailed*) exit 2 ;;
esac
[[ $state == *$'\nRetryable: '* ]] && exit 1
# Ray gives the job's exit code only as text, on the first line of its message.
[[ ${state%%$'\n'*} =~ failed\ with\ exit\ code\ ([23])[,.] ]] && exit "${BASH_REMATCH[1]}"
exit 1
