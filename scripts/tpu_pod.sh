#!/usr/bin/env bash
# Trains on a Cloud TPU slice. See docs/tpu.md.
set -euo pipefail

exit_with_usage() {
    echo "usage: PROJECT=... ZONE=... TPU=v6e-64 [NAME=jaxllm] [SPOT=1] $0 [--dry-run] COMMAND" >&2
    echo "commands: create | install [FILE...] | train [CONFIG] [key=value ...] |" \
        "logs | stop | delete" >&2
    exit 2
}

dry_run=
if [[ ${1:-} == --dry-run ]]; then
    dry_run=1
    shift
fi
[[ $# -gt 0 && -n ${PROJECT:-} && -n ${ZONE:-} && -n ${TPU:-} ]] || exit_with_usage
name=${NAME:-jaxllm}
location_flags=("--project=$PROJECT" "--zone=$ZONE")

run_command() {
    if [[ $dry_run ]]; then
        printf '%q ' "$@"
        echo
    else
        "$@"
    fi
}

run_on_all_hosts() {
    run_command gcloud compute tpus tpu-vm ssh "$name" "${location_flags[@]}" \
        --worker=all --command="$1"
}

command=$1
shift
case $command in
create)
    case $TPU in
    v4-*) runtime=tpu-ubuntu2204-base ;;
    v5e-* | v5litepod-*) runtime=v2-alpha-tpuv5-lite ;;
    v5p-*) runtime=v2-alpha-tpuv5 ;;
    v6e-*) runtime=v2-alpha-tpuv6e ;;
    tpu7x-*)
        echo "The Cloud TPU API, which this script calls, does not serve TPU7x." \
            "See docs/tpu.md." >&2
        exit 2
        ;;
    *) exit_with_usage ;;
    esac
    options=(--node-id="$name" --accelerator-type="${TPU/v5e/v5litepod}")
    options+=(--runtime-version="$runtime")
    [[ ${SPOT:-0} == 0 ]] || options+=(--spot)
    run_command gcloud compute tpus queued-resources create "$name" "${location_flags[@]}" \
        "${options[@]}"
    while :; do
        state=$(run_command gcloud compute tpus queued-resources describe "$name" \
            "${location_flags[@]}" --format='value(state.state)')
        echo "$state"
        [[ $dry_run || $state == ACTIVE ]] && break
        [[ $state != FAILED && $state != SUSPEND* ]] || exit 1
        sleep 30
    done
    ;;
install)
    archive=$(mktemp -d)/jaxllm.tar
    trap 'rm -r "$(dirname "$archive")"' EXIT
    run_command git -C "$(dirname "$0")/.." archive --output="$archive" HEAD
    run_command gcloud compute tpus tpu-vm scp "$archive" "$@" "$name:" "${location_flags[@]}" \
        --worker=all
    run_on_all_hosts 'set -e; mkdir -p jaxllm-source; tar -xf jaxllm.tar -C jaxllm-source
python3 -m pip install -q --user uv
python3 -m uv venv --allow-existing --python "$(cat jaxllm-source/.python-version)" jaxllm-env
python3 -m uv pip install --python jaxllm-env --constraint jaxllm-source/constraints.txt \
    --reinstall-package jaxllm "./jaxllm-source[tpu,gcs]"'
    ;;
train)
    [[ $# -gt 0 ]] || exit_with_usage
    # The lock prevents a concurrent `train` from starting, and from overwriting the PID file.
    run_on_all_hosts "nohup flock -n jaxllm.lock \
sh -c 'echo \$\$ >jaxllm.pid; exec jaxllm-env/bin/jaxllm train \"\$@\"' - \
$(printf '%q ' "$@") >>jaxllm.log 2>&1 </dev/null &"
    ;;
logs) run_on_all_hosts 'tail -n 20 jaxllm.log' ;;
stop)
    run_on_all_hosts "flock -n jaxllm.lock true || kill \$(cat jaxllm.pid); flock jaxllm.lock true"
    ;;
delete)
    run_command gcloud compute tpus queued-resources delete "$name" "${location_flags[@]}" \
        --force --quiet
    ;;
*) exit_with_usage ;;
esac
