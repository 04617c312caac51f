# An image for one deployment's binary. The context is this repository, or a crate that
# `plimsoll new` made with a Git dependency on Plimsoll.
#
#   podman build -f Containerfile --build-arg BIN=smollm2-split -t REF .
#   podman build -f Containerfile --build-arg BIN=glm-5-3 --build-arg FEATURES=cuda -t REF .
#
# The default image holds the gateway too. `--target worker` gives the binary alone.
# Weights and secrets are mounted, and the container runtime supplies the NVIDIA driver.

FROM docker.io/library/rust:1.95-bookworm AS build
ARG BIN
ARG FEATURES=""
RUN test -n "$BIN" || { echo "name the binary: --build-arg BIN=NAME" >&2; exit 1; }
# Only the build needs NVRTC.
ENV PLIMSOLL_NVRTC=/opt/nvrtc/nvidia/cu13/lib
RUN case "$FEATURES" in *cuda*) \
      apt-get update && apt-get install -y --no-install-recommends python3-pip && \
      pip install --target /opt/nvrtc nvidia-cuda-nvrtc==13.0.88 ;; esac
WORKDIR /source
COPY . .
RUN cargo build --release --target-dir /target --bin "$BIN" --features "$FEATURES" && \
    install -s "/target/release/$BIN" /server

FROM docker.io/library/debian:bookworm-slim AS worker
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /server /usr/local/bin/server
ENV NVIDIA_DRIVER_CAPABILITIES=compute
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/server"]

FROM docker.io/library/python:3.11-slim-bookworm
RUN pip install --no-cache-dir smg==1.13.0
COPY --from=build /server /usr/local/bin/server
ENV NVIDIA_DRIVER_CAPABILITIES=compute
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/server"]
