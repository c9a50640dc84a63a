# From the top of the checkout:
#
#   docker build -f deploy/Dockerfile -t lockstep .
#   docker run --gpus all --shm-size 1g --stop-timeout 40 -p 127.0.0.1:8000:8000 \
#       -v lockstep-cache:/home/lockstep/.cache lockstep serve HuggingFaceTB/SmolLM2-135M-Instruct
#
# For the CPU alone, add --build-arg BUILD_IMAGE=debian:12 --build-arg RUN_IMAGE=debian:12-slim.
ARG BUILD_IMAGE=nvidia/cuda:13.0.0-devel-ubuntu24.04
ARG RUN_IMAGE=nvidia/cuda:13.0.0-runtime-ubuntu24.04

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
# ON, so that a toolkit which cannot be used fails here, and not on the first GPU.
RUN if command -v nvcc; then export LOCKSTEP_CMAKE_ARGS=-DLKS_CUDA=ON; fi && deploy/package.sh

FROM ${RUN_IMAGE}
COPY --from=build /src/build/lockstep_*.deb /tmp/
# mpirun reaches other pods through sshd (kubernetes/several-hosts.yaml). No image should hold keys.
# NCCL needs ibverbs-providers for RDMA. The base image decides the versions.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        /tmp/lockstep_*.deb ca-certificates ibverbs-providers openssh-server tini \
    && rm -rf /tmp/lockstep_*.deb /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && useradd --no-log-init --create-home --uid 10001 lockstep \
    && install -d -o lockstep -g lockstep /home/lockstep/.cache

USER 10001
WORKDIR /home/lockstep
ENV LOCKSTEP_HOST=0.0.0.0
EXPOSE 8000
# tini reaps the ranks of an mpirun that has died.
ENTRYPOINT ["tini", "--", "lockstep"]
CMD ["--help"]
