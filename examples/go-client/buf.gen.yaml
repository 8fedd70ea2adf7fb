version: v2
clean: true
managed:
  enabled: true
  override:
    - file_option: go_package_prefix
      value: example.com/yarn-gpu-client/gen
inputs:
  - directory: ../../proto
    paths: [../../proto/yarn_gpu/v1/api.proto]
plugins:
  - local: [go, tool, protoc-gen-go]
    out: gen
    opt: paths=source_relative
    include_imports: true
  - local: [go, tool, protoc-gen-go-grpc]
    out: gen
    opt: paths=source_relative
