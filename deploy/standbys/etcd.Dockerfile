# Debian's etcd, for compose.yaml beside this file.

ARG BASE=debian:bookworm-slim

FROM ${BASE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends etcd-client etcd-server \
    && apt-get clean && rm -r /var/lib/apt/lists/* \
    && install --directory --owner=10001 --group=10001 /data
USER 10001:10001
VOLUME /data
HEALTHCHECK --interval=10s CMD ["etcdctl", "endpoint", "health"]
ENTRYPOINT ["etcd"]
