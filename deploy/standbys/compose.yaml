# The job of ../compose.yaml on two shards, each with a standby, and an etcd of three members.
#
#   docker compose --file deploy/standbys/compose.yaml up

x-args: &args
  BASE: ${GRADPOOL_BASE_IMAGE:-debian:bookworm-slim}

x-build: &build
  context: ../..
  dockerfile: deploy/Dockerfile
  args: *args

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-etcd: &etcd
  <<: *confined
  build:
    context: .
    dockerfile: etcd.Dockerfile
    args: *args
  restart: unless-stopped

x-members: &members
  ETCD_INITIAL_CLUSTER: etcd-0=http://etcd-0:2380,etcd-1=http://etcd-1:2380,etcd-2=http://etcd-2:2380
  ETCD_LISTEN_CLIENT_URLS: http://0.0.0.0:2379
  ETCD_LISTEN_PEER_URLS: http://0.0.0.0:2380
  ETCD_DATA_DIR: /data/etcd
  ETCD_AUTO_COMPACTION_RETENTION: 1h
  ETCD_PRE_VOTE: "true" # Or a member that was cut off forces an election when it returns.
  ETCD_LOGGER: zap
  ETCD_LOG_LEVEL: error

x-daemon: &daemon
  <<: *confined
  build:
    <<: *build
    target: daemon
  restart: unless-stopped
  stop_grace_period: 30m # For a standby to catch up, or for the last checkpoint.
  # A daemon needs etcd in order to leave, and this has Compose stop etcd last.
  depends_on: [etcd-0, etcd-1, etcd-2]

x-cluster: &cluster
  GRADPOOL_ETCD: etcd-0,etcd-1,etcd-2
  GRADPOOL_CLUSTER: fashion-mnist
  GRADPOOL_SHARD_COUNT: "2"
  # The network is internal, and no port is published. Before you change that, use TLS and a token,
  # and protect etcd too.
  GRADPOOL_INSECURE: "true"

x-client: &client
  <<: *confined
  build:
    <<: *build
    target: fashion-mnist
  init: true # A container's first process ignores SIGTERM unless it has a handler.
  restart: on-failure
  environment:
    GRADPOOL_ADDRESS: shard-0-a:7411,shard-0-b:7411
  depends_on: [shard-0-a, shard-0-b, shard-1-a, shard-1-b]

services:
  etcd-0:
    <<: *etcd
    environment:
      <<: *members
      ETCD_NAME: etcd-0
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-0:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-0:2380
    volumes: ["etcd-0:/data"]
  etcd-1:
    <<: *etcd
    environment:
      <<: *members
      ETCD_NAME: etcd-1
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-1:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-1:2380
    volumes: ["etcd-1:/data"]
  etcd-2:
    <<: *etcd
    environment:
      <<: *members
      ETCD_NAME: etcd-2
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-2:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-2:2380
    volumes: ["etcd-2:/data"]
  shard-0-a:
    <<: *daemon
    environment:
      <<: *cluster
      GRADPOOL_SHARD: "0"
      GRADPOOL_ADVERTISE: shard-0-a:7411
    volumes: ["shard-0-a:/data"]
  shard-0-b:
    <<: *daemon
    environment:
      <<: *cluster
      GRADPOOL_SHARD: "0"
      GRADPOOL_ADVERTISE: shard-0-b:7411
    volumes: ["shard-0-b:/data"]
  shard-1-a:
    <<: *daemon
    environment:
      <<: *cluster
      GRADPOOL_SHARD: "1"
      GRADPOOL_ADVERTISE: shard-1-a:7411
    volumes: ["shard-1-a:/data"]
  shard-1-b:
    <<: *daemon
    environment:
      <<: *cluster
      GRADPOOL_SHARD: "1"
      GRADPOOL_ADVERTISE: shard-1-b:7411
    volumes: ["shard-1-b:/data"]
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
  etcd-0:
  etcd-1:
  etcd-2:
  shard-0-a:
  shard-0-b:
  shard-1-a:
  shard-1-b:
