#!/usr/bin/env bash
# Runs a command with a two-node Ray cluster, whose address is in $RAY_ADDRESS. Linux only.
# Both run in new network and PID namespaces, so they can reach only loopback, and the cluster is
# terminated when the command exits.
set -euo pipefail
if [[ $$ != 1 ]]; then
    exec unshare --map-root-user --net --pid --mount-proc --fork --kill-child bash "$0" "$@"
fi
if [[ $(ip -o link | wc -l) != 1 ]]; then
    echo "The network namespace has an interface other than loopback." >&2
    exit 1
fi
ip link set lo up

temp_directory=$(mktemp -d /tmp/ray.XXXXXX)
trap 'rm -rf "$temp_directory"' EXIT
# Even with usage statistics off, Ray queries cloud metadata addresses unless this file exists.
echo "provider: {type: local}" > "$temp_directory/ray_bootstrap_config.yaml"
export RAY_USAGE_STATS_ENABLED=0 RAY_ADDRESS=127.0.0.1:6379
RAY_AUTH_TOKEN=$(python -c "import secrets; print(secrets.token_hex(32))")
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
node_options=(--node-ip-address=127.0.0.1 --num-cpus=1 --num-gpus=0)
node_options+=(--object-store-memory=200000000 --disable-usage-stats)
HOME=$temp_directory ray start --head --port=6379 --include-dashboard=false \
    --temp-dir="$temp_directory" "${node_options[@]}" >&2
HOME=$temp_directory ray start --address=$RAY_ADDRESS "${node_options[@]}" >&2
"$@"
