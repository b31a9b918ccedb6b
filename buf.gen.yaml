version: v2
managed:
  enabled: true
  override:
    - file_option: go_package_prefix
      value: offramp.dev/api
plugins:
  - local: protoc-gen-go
    out: proto/go
    opt: paths=source_relative
  - local: protoc-gen-go-grpc
    out: proto/go
    opt: paths=source_relative
  - local: protoc-gen-doc
    out: docs
    opt: proto/api.md.tmpl,api.md
    strategy: all
