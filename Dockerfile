# For a CPU:  docker build --tag antiphon .
# For a GPU:  docker build --tag antiphon --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM python:3.12-slim-bookworm AS cpu
# On x86, torch from PyPI brings gigabytes of CUDA libraries, so its CPU build goes in first.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir torch==2.13.0+cpu --extra-index-url "$TORCH_INDEX"
ENV EXTRAS=webrtc

# The wheels bring CUDA's libraries, and the host its driver. Triton needs a C compiler for its launchers.
FROM python:3.12-slim-bookworm AS cuda
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
ENV EXTRAS=webrtc,cuda

FROM ${DEVICE}
COPY . /tmp/antiphon
RUN pip install --no-cache-dir "/tmp/antiphon[$EXTRAS]" && rm -rf /tmp/antiphon
RUN useradd --create-home antiphon && install -d -o antiphon /models
USER antiphon
ENV HF_HOME=/models XDG_CACHE_HOME=/models/cache
VOLUME /models
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=20m CMD python -c "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"
ENTRYPOINT ["antiphon"]
CMD ["serve", "--host", "0.0.0.0"]
