#!/usr/bin/env bash
# MPICH with no ssh and no yarn-gpu: plain_mpi.sh FOLDER WORKER WORKERS RANKS_PER_WORKER COMMAND...
# Run it once for each worker. FOLDER has a named pipe for each, through which worker 0's mpiexec
# says what to start. A worker whose peers have yet to come waits, and holds its container.
set -euo pipefail
folder=$1 worker=$2 workers=$3 ranks=$4
shift 4
# As yarn-gpu sets them for a gang on one machine.
export FI_TCP_IFACE=lo FI_SOCKETS_IFACE=lo UCX_NET_DEVICES=lo OMP_NUM_THREADS=1 PYTHONUNBUFFERED=1
if [ "$worker" = 0 ]; then
  hosts=$(seq -s, -f "127.64.0.%g:$ranks" "$workers")
  next=0
  mpiexec -launcher manual -rmk user -localhost 127.0.0.1 -genvnone -bind-to none \
    -hosts "$hosts" -n $((workers * ranks)) "$@" |
    while IFS= read -r line; do
      case $line in
        HYDRA_LAUNCH:*) echo "${line#HYDRA_LAUNCH:}" > "$folder/$next" & next=$((next + 1)) ;;
        HYDRA_*) ;;
        *) printf '%s\n' "$line" ;;
      esac
    done &
fi
eval "$(cat "$folder/$worker")"
[ "$worker" != 0 ] || wait $!
