# Install as /etc/yarn-gpu/scheduler.yaml, and check it with `yarn-gpu doctor --config FILE`.
# docs/operating.md is the reference, and also has the keys of the local backend.
#
# A key with no space after its `#` is commented out. It shows its default, if it has one.
# `systemctl reload yarn-gpu` applies changes to `queues`. The rest need a restart, which leaves
# jobs running.

# The journal, keys and secrets. Keep it on a local disk.
state_dir: /var/lib/yarn-gpu
# For a standby, the state is in PostgreSQL. All its schedulers need the same key.
#state_url: postgresql://yarn_gpu_scheduler@db.example.com/yarn_gpu?sslmode=verify-full
#state_key_file: /etc/yarn-gpu/state.key
#state_lease: 6s
#backend: yarn

# Users call this port, and so does each job's master from its node.
listen: 0.0.0.0:7390
# The name that they connect to, if it is not this host's own.
#advertise: scheduler.example.com
# Without these the scheduler makes a certificate, and the client file pins it.
#tls:
  #certificate_file: /etc/yarn-gpu/tls.crt
  #key_file: /etc/yarn-gpu/tls.key

# Each job's code, logs and checkpoints go in a folder here.
job_root: hdfs:///yarn-gpu
# Shared paths under which a job may put its checkpoint.dir.
#checkpoint_roots: [/shared/checkpoints]

# The other policies are fifo, fair and fair-share.
#policy: gpu-fifo
# Later jobs may pass the first in the queue until it has waited this long. It may also be strict
# or never.
#reserve_after: 1h
#fair_share:
  # After this long, a user's GPU time counts half.
  #half_life: 7d
  # Users who are not named have a weight of 1.
  #weights: {user1: 2}
# How long a gang may take to get ready, from its admission.
#start_timeout: 2m
# The longest that a later job may keep GPUs from an earlier one.
#max_grace: 2m
# How long a worker or a master may be silent before it is given up. From 8s to 5m.
#silence_timeout: 45s
# How long a gang keeps its containers while its store is out of service or full.
#storage_timeout: 30m
# The most that one worker stores of its job's working folder.
#max_kept_size: 100GiB
#max_kept_files: 1000000
# The most of `runtime.files` and of checkpoints that a node caches for one user on each disk.
#data_cache_size: 100GiB
# Lets nodes present simulated GPUs. It is only for trying things on a sandbox's Hadoop.
#simulated_gpus: false

yarn:
  # Under Kerberos, the scheduler's own login.
  #principal: yarn-gpu/scheduler.example.com@EXAMPLE.COM
  #keytab_file: /etc/yarn-gpu/yarn-gpu.keytab
  # Run each job as its owner. Always on under Kerberos, and otherwise off unless set.
  #impersonate: true
  # Accounts that cannot submit, in addition to root, Hadoop's own accounts and the scheduler's.
  #system_users: [hive, spark]
  # Under Kerberos, the file systems that jobs may name besides the default and the name services.
  #file_systems: [hdfs://archive.example.com:8020]
  # Under Kerberos, start even if WebHDFS would carry delegation tokens over plain HTTP.
  #allow_plain_http: false
  # How long delegation tokens last. By default the scheduler asks the NameNode.
  #token_lifetime: 7d
  # A Python on the nodes, of the scheduler's minor version, to use in place of the shipped one.
  #python: /usr/bin/python3.11
  #master_memory: 512MiB
  # A longer time eases the ResourceManager's load, and delays each start by as much.
  #master_heartbeat: 200ms
  # How many masters may wait for a job. With 0, every job starts a new application.
  #early_masters: 4

access:
  # With these, users call with their Kerberos tickets. Without them, only with tokens.
  #principal: yarn-gpu/scheduler.example.com@EXAMPLE.COM
  #keytab_file: /etc/yarn-gpu/yarn-gpu.keytab
  # In these realms NAME@REALM is the user NAME. By default only in that of `principal`.
  #realms: [EXAMPLE.COM]
  # The user of any other principal.
  #principals: {ci/build.example.com@EXAMPLE.COM: ci}
  # Who may control every job, drain nodes and create tokens.
  #operators: [operator1]
  #operator_groups: [gpu-operators]
  # Serve other users even if their jobs could read state_dir, as they can where a NodeManager on
  # this host runs containers as the scheduler's account.
  #trust_all_users: false
  # By default in state_dir.
  #audit_file: /var/lib/yarn-gpu/audit.log
  #max_jobs_per_user: 10000
  #max_uploads_per_user: 20GiB
  #max_streams_per_user: 256
  #max_calls_per_user: 500

dashboard:
  # Where browsers reach the dashboard, with the same certificate as the API. Without this line
  # it is off, unless `listen` above stays on this machine.
  listen: 0.0.0.0:7392
  # The address that browsers open, if the dashboard is behind a proxy.
  #url: https://gpus.example.com
  #enabled: true

monitoring:
  # Where Prometheus reads /metrics. By default no port is open.
  #listen: 127.0.0.1:7391
  # The other format is json.
  #log_format: text

# Where jobs' notices may go. By default nowhere, and a job that asks for one is refused.
notify:
  #mail:
    #server: smtp.example.com:587
    #sender: yarn-gpu@example.com
    # The default is implicit on port 465, none on loopback, and otherwise starttls.
    #tls: starttls
    #user: yarn-gpu
    #password_file: /etc/yarn-gpu/mail-password
    # Without this, users may name any address.
    #domains: [example.com]
  # A job's webhook must be one of these URLs, or below one.
  #webhooks: [https://chat.example.com/hooks/]

# By default nothing is pruned. A job's logs and the checkpoints in its folder go with it.
retention:
  #jobs: 90d
  #environments: 30d
  # Only logs what would be removed.
  #dry_run: false

queues:
  default:
    yarn_queue: default
    # Who may submit to it. With neither, everyone.
    #users: [user1]
    #groups: [gpu-users]
    # The highest priority of its jobs. Without it, only operators may go above 0.
    #max_priority: 10
    # Its guarantee. While these GPUs are idle, they are lent to jobs that can give them back.
    #guaranteed_gpus: 0
    #max_gpus: 64
    #max_gpus_per_user: 16
    # Its jobs run only on nodes with this YARN label.
    #node_label: gpu
    # The limit of a job that sets no time_limit, and the most that a job may set.
    #default_time_limit: 8h
    #max_time_limit: 2d
    # A time slice for all its jobs. For a job that cannot save, it is a time limit.
    #time_slice: 12h
    # Its jobs may be stopped for others even if they cannot save.
    #stop_any: false

# What YARN does not know about the nodes. Each key is a pattern of node names.
nodes:
  #"gpu-*":
    # Only where YARN knows nothing of GPUs.
    #gpus: 8
    # Without these two, the scheduler learns them from the first job on the node.
    #gpu_model: NVIDIA A100
    #gpu_memory: 80GiB
