# One image for the head and the workers. From the root of the checkout:
#   docker build -f cluster/Dockerfile --build-arg DEVICE=cuda -t silvic-ray:cuda-1 .
# DEVICE is cpu, cuda or neuron. STORAGE is s3, gcs or azure.
ARG DEVICE=cpu

# Python 3.14, except for Neuron: AWS builds its packages for 24.04, which has Python 3.12.
FROM ubuntu:26.04 AS system-cpu
FROM ubuntu:26.04 AS system-cuda
FROM ubuntu:24.04 AS system-neuron

FROM system-${DEVICE} AS cpu
ARG DEBIAN_FRONTEND=noninteractive
# Ray's launcher sets workers up from the head, with ssh and rsync.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates openssh-client python3-venv rsync \
    && rm -rf /var/lib/apt/lists/*
# For cluster/kuberay/launch.sh. Keep it within one minor version of the Kubernetes cluster.
COPY --from=registry.k8s.io/kubectl:v1.34.1 /bin/kubectl /usr/local/bin/kubectl

# Every Ray worker process imports Ray Data afresh, several times slower without bytecode.
ENV VIRTUAL_ENV=/opt/silvic-ray/venv \
    PATH=/opt/silvic-ray/venv/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    UV_NO_CACHE=1 \
    UV_COMPILE_BYTECODE=1
WORKDIR /opt/silvic-ray/checkout
COPY pyproject.toml constraints.txt ./
ARG STORAGE=s3
# Ray's AWS autoscaler needs boto3. It is installed with the rest, so that uv picks a botocore
# that s3fs accepts too.
RUN python3 -m venv "$VIRTUAL_ENV" \
    && pip install uv==0.14.0 \
    && uv pip install -c constraints.txt -r pyproject.toml --extra cluster --extra "$STORAGE" boto3

FROM cpu AS cuda
# The host supplies only the driver. The extra brings NVRTC, which compiles the kernel.
RUN uv pip install -c constraints.txt -r pyproject.toml --extra cuda12
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM cpu AS neuron
ARG DEBIAN_FRONTEND=noninteractive
ADD --chmod=644 https://apt.repos.neuron.amazonaws.com/GPG-PUB-KEY-AMAZON-AWS-NEURON.PUB \
    /etc/apt/keyrings/neuron.asc
# SDK 2.32.0, as in docs/neuron.md. The driver stays on the host.
RUN echo "deb [signed-by=/etc/apt/keyrings/neuron.asc] https://apt.repos.neuron.amazonaws.com noble main" \
        > /etc/apt/sources.list.d/neuron.list \
    && apt-get update \
    && apt-get install -y --no-install-recommends \
        "aws-neuronx-runtime-lib=2.34.10.0*" \
        "aws-neuronx-collectives=2.34.10.0*" \
        "aws-neuronx-tools=2.32.28.0*" \
        libarchive13t64 libgomp1 libpython3.12t64 pciutils \
    && rm -rf /var/lib/apt/lists/*
COPY cluster/neuron cluster/neuron
RUN pip install -c constraints.txt -r cluster/neuron/runtime.txt \
    && python3 -m venv /opt/silvic-ray/nki \
    && /opt/silvic-ray/nki/bin/pip install -r cluster/neuron/compiler.txt
ENV LD_LIBRARY_PATH=/opt/aws/neuron/lib

# The checkout comes last, so that a change to a job file rebuilds only small layers.
FROM ${DEVICE}
COPY . .
# Editable, so that jobs/score.py and the workers import one and the same copy.
RUN uv pip install --no-deps -e . \
    && python -m compileall -q silvic_ray kernels
# Numba compiles for the processor that it finds, so each node fills a cache of its own.
ENV HOME=/home/ubuntu \
    NUMBA_CACHE_DIR=/home/ubuntu/.cache/numba \
    RAY_USAGE_STATS_ENABLED=0
# The id of the hosts' ssh user, who owns the token that Ray's launcher mounts in this folder.
USER 1000:1000
RUN mkdir -p "$HOME/.ray" "$NUMBA_CACHE_DIR"
