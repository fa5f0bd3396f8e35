# From the top of the checkout: docker build -f deploy/Dockerfile -t gptj-serve .
# torch's wheels bring CUDA's libraries, and `--gpus all` brings the driver.
FROM python:3.11-slim-bookworm

# Triton and the CPU kernels compile at run time. KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home gptj \
    && install -d -o gptj -g gptj /cache

COPY constraints.txt /tmp/source/
RUN pip install --no-cache-dir -c /tmp/source/constraints.txt torch "ray[serve,data]"
COPY pyproject.toml README.md /tmp/source/
COPY serve_app /tmp/source/serve_app
RUN pip install --no-cache-dir -c /tmp/source/constraints.txt /tmp/source && rm -rf /tmp/source

USER 1000
WORKDIR /home/gptj
ENV XDG_CACHE_HOME=/cache TRITON_CACHE_DIR=/cache/triton
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
# Where GKE mounts the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV RAY_ROTATION_MAX_BYTES=20000000 RAY_ROTATION_BACKUP_COUNT=2 \
    RAY_event_stats_print_interval_ms=21600000
# Ray would run replicas at nice 15, below any other program.
ENV RAY_worker_niceness=0
# On this address it starts only with GPTJ_API_KEY, GPTJ_API_KEY_FILE or GPTJ_ALLOW_ANONYMOUS=true.
ENV GPTJ_DEVICE=cuda GPTJ_HOST=0.0.0.0 GPTJ_PORT=8080
VOLUME /cache
EXPOSE 8080

# The first start downloads 12 GB.
HEALTHCHECK --start-period=30m --interval=15s --timeout=10s \
    CMD wget -q -O /dev/null "http://127.0.0.1:${GPTJ_PORT}/health" || exit 1
CMD ["gptj", "serve"]
