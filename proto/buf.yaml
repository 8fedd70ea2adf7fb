version: v2
lint:
  use: [STANDARD]
breaking:
  use: [FILE]
  # A master and its workers always come from one release. Every other file is spoken between
  # releases, by clients or by masters that outlive an upgrade, or describes stored files.
  # The release's early masters have no gang yet. They exit when their call is refused.
  ignore: [yarn_gpu/v1/worker.proto, yarn_gpu/v1/early_master.proto]
