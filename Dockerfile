# The server, on a CPU. Docker has not built this file, but its commands have run in a chroot of Debian 13.

FROM python:3.11-slim-trixie AS build
# Debian's archive drops a version at its next update, so a pinned compiler would break the build.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/forerun
ENV PATH=/opt/forerun/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source

# PyTorch's CPU build, which leaves out gigabytes of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-deps --index-url "$TORCH_INDEX" torch==2.13.0

COPY . .
RUN pip install --constraint constraints.txt .

FROM python:3.11-slim-trixie
COPY --from=build /opt/forerun /opt/forerun
RUN useradd --uid 10001 --create-home forerun && install --directory --owner forerun /models
ENV PATH=/opt/forerun/bin:$PATH HF_HOME=/models
USER 10001
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["forerun", "serve", "--host", "0.0.0.0"]
