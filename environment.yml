# All that the C++ build and its tests need, for a Linux system other than Debian 12.
# docs/install.md shows how to use it.
name: gradpool
channels:
  - conda-forge
  - nodefaults
dependencies:
  - c-compiler
  - cxx-compiler
  - ccache
  - cmake
  - ninja
  - pkg-config

  - cereal
  - cli11
  - etcd
  - gmock
  - gtest
  - libabseil
  - libgrpc
  - libhwy
  - libprotobuf
  - nlohmann_json
  - openblas
  - openssl
  - prometheus-cpp
  - spdlog
  - tomlplusplus
  - xxhash
  - zlib
