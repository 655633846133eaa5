# Adds the client to a worker's image: vLLM's for CUDA, or with --build-arg BASE=IMAGE vllm-gaudi's, vllm-ascend's or your own.
ARG BASE=vllm/vllm-openai:v0.36.0
FROM ${BASE}

# Numba files its cache under the CPU's model, and the node's is not the builder's.
ENV NUMBA_CPU_NAME=generic \
    NUMBA_CACHE_DIR=/opt/slotwise/kernels

COPY . /usr/src/slotwise
# Numba reads a cache only from a folder that it can write to, and the worker may run as any user.
RUN sh /usr/src/slotwise/deploy/image/install.sh && chmod -R a+w /opt/slotwise/kernels
