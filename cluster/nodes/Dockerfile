# The image of every cluster file, and of one machine. From the repository root: make image
FROM ubuntu:24.04

# Triton compiles a launcher at first use, with gcc and Python's headers, and torch.compile needs
# g++. Ray's launcher needs rsync and ssh, KubeRay's probes wget, and InfiniBand the verbs library.
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    ca-certificates g++ gcc ibverbs-providers make openssh-client python3-dev python3-venv rsync wget \
    && rm -rf /var/lib/apt/lists/*

# For AWS, name a release of the EFA installer. It brings libfabric and NCCL's plug-in.
ARG EFA=
RUN if [ -n "$EFA" ]; then cd /tmp && apt-get update \
    && wget -qO- "https://efa-installer.amazonaws.com/aws-efa-installer-$EFA.tar.gz" | tar xz \
    && cd aws-efa-installer && ./efa_installer.sh --yes --skip-kmod --skip-limit-conf --no-verify \
    && ldconfig && rm -rf /tmp/aws-efa-installer /var/lib/apt/lists/*; fi

WORKDIR /opt/crossreel
COPY README.md Makefile pyproject.toml setup.py ./
COPY benchmarks benchmarks
COPY cluster cluster
COPY configs configs
COPY core core
COPY crossreel crossreel
COPY examples examples
COPY kernels kernels
COPY tests tests
COPY trainers trainers

# Ray's autoscaler needs the two clouds' clients.
ARG PACKAGES=".[s3,gcs,serve] boto3 google-api-python-client pytest"
RUN python3 -m venv .venv && .venv/bin/pip install --no-cache-dir \
    --constraint cluster/nodes/constraints.txt $PACKAGES
ENV PATH=/opt/crossreel/.venv/bin:$PATH

# `ray job stop` would kill a run after 3 seconds, before its checkpoint is written.
ENV RAY_JOB_STOP_WAIT_TIME_S=120
