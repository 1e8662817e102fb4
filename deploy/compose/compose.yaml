# export KERNELPOOL_TOKEN=$(openssl rand -hex 24) DOCKER_GID=$(stat -c %g /var/run/docker.sock)
# docker compose -f deploy/compose/compose.yaml up --build
#
# This container holds the engine's socket, and whoever holds that is root on the engine's host.
# Run nothing else in it. docs/guides/production.md says more.
services:
  kernelpool:
    build:
      context: ../..
      dockerfile: deploy/compose/Dockerfile
      args:
        BASE: ${SERVICE_BASE:-python:3.12-slim}
        PIP_NO_INDEX: ${PIP_NO_INDEX:-0}
    environment:
      KERNELPOOL_TOKEN: ${KERNELPOOL_TOKEN:?set it to a secret, such as the output of openssl rand -hex 24}
      KERNELPOOL_SERVER_NAMES: kernelpool # what other services of this file call it
      KERNELPOOL_STORE: /data/store
      # XDG_CACHE_HOME: /var/cache/kernelpool # for the startup snapshot: see docs/guides/production.md
      # These are passed on if they are set. Any other setting can be added in the same way.
      KERNELPOOL_IMAGE:
      KERNELPOOL_WARM:
      KERNELPOOL_MEMORY:
      KERNELPOOL_PRELOAD:
      KERNELPOOL_TENANTS:
    ports:
      # Without the address, Docker would open the port to the network, past the host's firewall.
      - "127.0.0.1:${SERVICE_PORT:-8000}:8000"
    volumes:
      - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
      - data:/data
      # - /var/cache/kernelpool:/var/cache/kernelpool
      - /tmp # files on their way in or out: on disk, so that they take no memory
    group_add:
      - ${DOCKER_GID:?set it to the group of the socket, or to 0 on Docker Desktop}
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 2m # a minute for running cells, and one to put sessions to sleep

volumes:
  data:
