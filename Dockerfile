# The server, on a CPU. This file has not been built or run: see docs/server.md.

FROM python:3.11-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/forerun
ENV PATH=/opt/forerun/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source

# PyTorch's CPU build, which leaves out gigabytes of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-deps --index-url "$TORCH_INDEX" torch==2.13.0

COPY . .
RUN pip install --constraint constraints.txt .

FROM python:3.11-slim
COPY --from=build /opt/forerun /opt/forerun
RUN useradd --uid 10001 --create-home forerun && install --directory --owner forerun /models
ENV PATH=/opt/forerun/bin:$PATH HF_HOME=/models
USER 10001
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["forerun", "serve", "--host", "0.0.0.0"]
