# The service, not a sandbox. Build it from the root of the checkout.
# The base needs `python` 3.10+ with pip, and root as its user.
ARG BASE=python:3.12-slim
FROM ${BASE}

# To build with no network, put every wheel into wheels/ and set this to 1.
ARG PIP_NO_INDEX=0
# On Kubernetes the service needs `all`.
ARG EXTRAS=server
COPY . /src
RUN python -m pip install --no-cache-dir --find-links /src/wheels "/src[${EXTRAS}]" \
    && mkdir /data \
    && python -c "import os; os.chown('/data', 10002, 10002)"

ENV HOME=/tmp KERNELPOOL_HOST=0.0.0.0
USER 10002:10002
# Healthy means that sandboxes can be had. The check sends no token, so it trusts any certificate.
HEALTHCHECK --interval=10s --start-period=10m \
    CMD ["python", "-c", "import http.client as h, os, ssl; at = '127.0.0.1', 8000; c = h.HTTPSConnection(*at, context=ssl._create_unverified_context()) if os.getenv('KERNELPOOL_TLS_CERT') else h.HTTPConnection(*at); c.request('GET', '/readyz'); assert c.getresponse().status == 200"]
ENTRYPOINT ["python", "-m", "kernelpool", "serve"]
