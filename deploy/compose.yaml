# Three shards and four workers train Fashion-MNIST, and an evaluator reports the accuracy.
#
#   docker compose --file deploy/compose.yaml up [--scale worker=8]

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile
  args:
    BASE: ${GRADPOOL_BASE_IMAGE:-debian:bookworm-slim}

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-shard: &shard
  <<: *confined
  build:
    <<: *build
    target: daemon
  restart: unless-stopped
  stop_grace_period: 30m # For the last checkpoint.

x-cluster: &cluster
  GRADPOOL_SHARDS: shard-0:7411,shard-1:7411,shard-2:7411
  # The network is internal, and no port is published. Before you change that, use TLS and a token.
  GRADPOOL_INSECURE: "true"

x-client: &client
  <<: *confined
  build:
    <<: *build
    target: fashion-mnist
  init: true # A container's first process ignores SIGTERM unless it has a handler.
  restart: on-failure
  environment:
    GRADPOOL_ADDRESS: shard-0:7411
  depends_on: [shard-0, shard-1, shard-2]

services:
  shard-0:
    <<: *shard
    environment:
      <<: *cluster
      GRADPOOL_SHARD: "0"
    volumes: ["shard-0:/data"]
  shard-1:
    <<: *shard
    environment:
      <<: *cluster
      GRADPOOL_SHARD: "1"
    volumes: ["shard-1:/data"]
  shard-2:
    <<: *shard
    environment:
      <<: *cluster
      GRADPOOL_SHARD: "2"
    volumes: ["shard-2:/data"]
  worker:
    <<: *client
    deploy:
      replicas: 4
  evaluator:
    <<: *client
    command: [fashion_mnist_evaluator]

networks:
  default:
    internal: true

volumes:
  shard-0:
  shard-1:
  shard-2:
