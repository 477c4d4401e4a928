# The coordinator, its console and its broker. See docs/how-to/container.md.
FROM python:3.15-slim-trixie

RUN apt-get update && apt-get install -y --no-install-recommends mosquitto && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /src/
COPY core /src/core
COPY export /src/export
COPY edge /src/edge
COPY coordinator /src/coordinator
COPY firmware-sim /src/firmware-sim
COPY pins /src/pins
RUN pip install --no-cache-dir --constraint /src/pins/development.txt '/src[coordinator]' && rm -rf /src
RUN useradd --system --create-home --home-dir /var/lib/fedloc-server fedloc

USER fedloc
WORKDIR /var/lib/fedloc-server
VOLUME /var/lib/fedloc-server
EXPOSE 8883 8443
ENTRYPOINT ["coordinator"]
CMD ["serve", "--state", "fleet", "--run-broker", "--console", "0.0.0.0:8443"]
