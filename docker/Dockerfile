# All three images, from the repository's root; `make images` builds and pushes them.
#   --target slim                            the router, the kvstore and the chart's hooks, with no torch
#   --target worker                          prefill and decode, for CUDA
#   --target worker --build-arg DEVICE=cpu   the same, for CPUs
# BASE may be any Debian or Ubuntu image with Python 3.11 or newer and its venv module.
ARG BASE=python:3.11-slim-bookworm

# A stage of its own, so that a change elsewhere in pyproject.toml installs nothing again.
FROM ${BASE} AS requirements
ARG DEVICE=cuda
# The worker's extras, with spaces between them: by default lmcache, and for cuda flashinfer. nixl is another.
ARG EXTRAS
WORKDIR /source
COPY pyproject.toml docker/requirements.py ./
RUN python3 requirements.py slim > slim.txt \
    && python3 requirements.py worker ${EXTRAS:-lmcache $(test "$DEVICE" = cpu || echo flashinfer)} > worker.txt

FROM ${BASE} AS slim-build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/baton
WORKDIR /source
COPY constraints.txt ./
COPY --from=requirements /source/slim.txt ./
RUN /opt/baton/bin/pip install -c constraints.txt -r slim.txt

FROM slim-build AS worker-build
ARG DEVICE=cuda
# Where torch comes from. By default, pip's own index for cuda and PyTorch's for cpu.
ARG TORCH_INDEX_URL
RUN case "$DEVICE" in \
      cuda) index="$TORCH_INDEX_URL" ;; \
      cpu) index="${TORCH_INDEX_URL:-https://download.pytorch.org/whl/cpu}" ;; \
      *) echo "DEVICE must be cuda or cpu, not '$DEVICE'" >&2; exit 1 ;; \
    esac \
    && /opt/baton/bin/pip install -c constraints.txt ${index:+--index-url "$index"} --no-deps torch
COPY --from=requirements /source/worker.txt ./
RUN /opt/baton/bin/pip install -c constraints.txt -r worker.txt
# FlashInfer's compiled kernels come from its own index, since the image has no nvcc. They take gigabytes.
RUN if [ -x /opt/baton/bin/flashinfer ]; then \
      cuda=$(/opt/baton/bin/python -c 'import torch; print(torch.version.cuda)') \
      && /opt/baton/bin/flashinfer install-jit-cache-wheel --cuda-version "$cuda"; \
    fi

# Baton's own code is a last small layer, so that a change to it moves no gigabytes.
FROM slim-build AS code
COPY . .
RUN /opt/baton/bin/pip install --no-deps --prefix /code .

FROM ${BASE} AS runtime
# Any user id may run these images, and one that has no name still needs a USER and a HOME that it can write to.
ENV PATH=/opt/baton/bin:$PATH HOME=/cache USER=baton PYTHONUNBUFFERED=1
RUN mkdir -m 1777 /cache
ENTRYPOINT ["baton"]
CMD ["--help"]

FROM runtime AS slim
COPY --from=slim-build /opt/baton /opt/baton
COPY --from=code /code /opt/baton
USER 10001:10001

FROM runtime AS worker
# Triton compiles a launcher for each kernel, against Python's headers. Python's own images have those already.
# NCCL and NIXL use an RDMA device only if they find its verbs library.
RUN headers=$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))') \
    && apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev ibverbs-providers \
      $(test -e "$headers/Python.h" || echo python3-dev) \
    && rm -rf /var/lib/apt/lists/*
COPY --from=worker-build /opt/baton /opt/baton
COPY --from=code /code /opt/baton
# The driver's libraries, where NVIDIA's runtime mounts them, or where some clouds do.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
