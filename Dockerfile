# docker build --target cpu --tag shoal:cpu .
# docker build --target cuda --tag shoal:cuda .

FROM python:3.15-slim-bookworm AS base
# Any user may write to the volumes, so that `docker run --user` works.
RUN useradd --uid 1000 --home-dir /cache shoal && mkdir --mode 777 /data /cache
WORKDIR /opt/shoal
COPY constraints.txt ./
COPY scripts/install.sh scripts/entrypoint.sh scripts/
# /data and port 80 are as in TGI's image. /cache keeps compiled kernels and converted checkpoints.
ENV PATH=/opt/shoal/.venv/bin:$PATH PIP_NO_CACHE_DIR=1 HF_HOME=/data XDG_CACHE_HOME=/cache HOME=/cache PORT=80
EXPOSE 80 3001
ENTRYPOINT ["sh", "/opt/shoal/scripts/entrypoint.sh"]
CMD ["--json-output"]


# torch's default build brings CUDA's libraries, and the container runtime brings the driver.
FROM base AS cuda
# Triton compiles a little C at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv .venv && pip install --constraint constraints.txt torch
COPY . .
RUN pip install --constraint constraints.txt '.[otel]'
# Some clusters mount the driver in this folder.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
VOLUME /data /cache
USER 1000:1000


FROM base AS cpu
RUN sh scripts/install.sh python3 torch
COPY . .
RUN pip install --constraint constraints.txt '.[otel]'
VOLUME /data /cache
USER 1000:1000
