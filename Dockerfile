# UNTESTED: this file has never been built. Its pip commands are those that tests/installs runs.
#
#   docker build -t etl .
#   docker run --rm -u "$(id -u)" -v "$PWD:/work" etl run workflow.yaml logs -o out
#
# For an NVIDIA GPU, with a driver for CUDA 13 and the NVIDIA Container Toolkit. The CUDA libraries come as wheels.
#
#   docker build -t etl-gpu --build-arg EXTRAS=gpu,s3,serve .
#   docker run --rm --gpus all -u "$(id -u)" -v "$PWD:/work" etl-gpu run workflow.yaml logs -o out
#
# cuDF does not yet install on Python 3.15.
FROM python:3.14-slim
ARG EXTRAS=cluster,s3,serve

COPY pyproject.toml README.md LICENSE /source/
COPY etlcli /source/etlcli
COPY ops /source/ops
RUN pip install --no-cache-dir "/source[$EXTRAS]" && rm -rf /source

# Any user can keep compiled kernels here. Mount a volume on it, or each container compiles them again.
ENV HOME=/cache
RUN mkdir -m 1777 /cache
USER 1000
WORKDIR /work
ENTRYPOINT ["etl"]
CMD ["--help"]
