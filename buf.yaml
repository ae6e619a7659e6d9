version: v2
modules:
  - path: proto
lint:
  use: [STANDARD]
  ignore_only:
    # A value with no layout is dense, and saved graphs rely on that.
    ENUM_ZERO_VALUE_SUFFIX: [proto/gradpool/v1/graph.proto]
breaking:
  use: [FILE]
