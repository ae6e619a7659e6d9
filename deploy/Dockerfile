# The daemon's image, and as the target fashion-mnist that of the demo's workers.
#
#   docker build --file deploy/Dockerfile --tag gradpool .

ARG BASE=debian:bookworm-slim
# "source" compiles the context. With "context" the context holds what deploy/gather.sh laid out.
ARG BINARIES=source

# ONBUILD keeps the classic builder, which runs every stage, from doing the one that is not chosen.
FROM ${BASE} AS from-source
ONBUILD COPY . /src
ONBUILD RUN cd /src \
    && ./run build gradpool fashion_mnist_worker fashion_mnist_evaluator \
    && deploy/gather.sh /gathered/daemon build/bin/gradpool \
    && deploy/gather.sh /gathered/fashion-mnist build/bin/fashion_mnist_*

FROM ${BASE} AS from-context
ONBUILD COPY . /gathered

FROM from-${BINARIES} AS binaries

FROM ${BASE} AS daemon
COPY --from=binaries /gathered/daemon /usr/local
# A base that has the libraries already needs no network.
RUN set -- $(cat /usr/local/packages) \
    && if ! dpkg-query --status "$@" >/dev/null 2>&1; then \
         apt-get update && apt-get install --yes --no-install-recommends "$@" \
         && apt-get clean && rm -r /var/lib/apt/lists/*; \
       fi \
    && install --directory --owner=10001 --group=10001 /data
USER 10001:10001
ENV GRADPOOL_LISTEN=0.0.0.0:7411 GRADPOOL_DATA_DIR=/data
VOLUME /data
EXPOSE 7411
HEALTHCHECK --interval=10s --timeout=15s --start-period=5m CMD ["gradpool", "status"]
ENTRYPOINT ["gradpool"]
CMD ["serve"]

FROM ${BASE} AS fashion-mnist
COPY --from=binaries /gathered/fashion-mnist /usr/local
RUN apt-get update \
    && apt-get install --yes --no-install-recommends dataset-fashion-mnist $(cat /usr/local/packages) \
    && apt-get clean && rm -r /var/lib/apt/lists/*
USER 10001:10001
CMD ["fashion_mnist_worker", "--live"]

# The last stage is the default target.
FROM daemon
