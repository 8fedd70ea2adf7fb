# Starts this worker's Ray node. The head then waits for the others, and runs its arguments.
set -eu

export RAY_ADDRESS=$YARN_GPU_HOSTS_HEAD
# Without a token, anyone who can reach the node could run code as you.
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$YARN_GPU_SECRET
export RAY_USAGE_STATS_ENABLED=0

# OMP_NUM_THREADS is the worker's number of CPUs. Ray sets its own for each task.
cpus=$OMP_NUM_THREADS
unset OMP_NUM_THREADS

# Port 0 is any free port. Ray's fixed defaults would clash with other jobs on the node.
export AUTOSCALER_METRIC_PORT=0
flags=(--temp-dir "$TMPDIR" --object-store-memory "$OBJECT_STORE_BYTES"
  --min-worker-port 0 --max-worker-port 0 --dashboard-agent-listen-port 0)

if [ "$YARN_GPU_ROLE" != head ]; then
  # Ray gives up on a head that is slow to start.
  until (: > "/dev/tcp/${RAY_ADDRESS%:*}/${RAY_ADDRESS##*:}") 2> /dev/null; do sleep 0.2; done
  exec ray start --address "$RAY_ADDRESS" --num-cpus "$cpus" --block "${flags[@]}" > /dev/null
fi

# Even with usage statistics off, the head asks the metadata servers of three clouds where it runs,
# unless it finds this file in its home.
echo '{}' > "$TMPDIR/ray_bootstrap_config.yaml"
HOME=$TMPDIR python - start --head --node-ip-address "${RAY_ADDRESS%:*}" \
  --port "${RAY_ADDRESS##*:}" --num-cpus 0 --include-dashboard false "${flags[@]}" > /dev/null << 'END'
import sys
# If `ray start` finds grpcio, it serves Ray Client on a fixed port. No flag turns that off.
sys.modules["grpc"] = None
import ray.scripts.scripts
if [int(part) for part in ray.__version__.split(".")[:2]] < [2, 55]:
    sys.exit("Install ray 2.55 or later. Older ones ignore the token or a worker's TMPDIR.")
ray.scripts.scripts.main()
END

python - << 'END'
import os, time, ray
ray.init(logging_level="error")
while len(ray.nodes()) <= len(os.environ["YARN_GPU_HOSTS_WORKER"].split(",")):
    time.sleep(0.2)
END
exec "$@"
