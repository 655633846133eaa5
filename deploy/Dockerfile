# The sidecar. From the repository's root: docker build --file deploy/Dockerfile --tag slotwise:0.2.0 .
ARG BASE=python:3.11-slim
FROM ${BASE}

# Numba files its cache under the CPU's model, and the node's is not the builder's.
ENV NUMBA_CPU_NAME=generic \
    NUMBA_CACHE_DIR=/tmp/kernels \
    PATH=/opt/slotwise/venv/bin:$PATH

COPY . /usr/src/slotwise
RUN python3 -m venv /opt/slotwise/venv \
    && sh /usr/src/slotwise/deploy/image/install.sh 'supervisor>=4.3,<5' \
    && install -m 644 /usr/src/slotwise/deploy/image/supervisord.conf /opt/slotwise/ \
    && install -d -m 1777 /run/slotwise

ENV SLOTWISE_GRPC=unix:///run/slotwise/grpc.sock \
    SLOTWISE_HTTP=[::]:9471 \
    SLOTWISE_LOG_FORMAT=json
USER 65532:65532
EXPOSE 9471
ENTRYPOINT ["/opt/slotwise/with-kernels"]
CMD ["supervisord", "--configuration", "/opt/slotwise/supervisord.conf"]
