# The default image, from the wheels of requirements.txt in wheels/, beside this file. They are
# mounted, so that no layer holds them.
#
# Only BuildKit can mount, so `kernelpool image build` takes these steps itself: it runs install.py
# in a container with no network, and saves the result with the settings below.
ARG BASE=python:3.12-slim
FROM ${BASE}

ARG PYTHON=python
ENV LANG=C.UTF-8 MPLCONFIGDIR=/opt/matplotlib SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt
USER 0:0
RUN --network=none --mount=type=bind,target=/opt/recipe,rw "${PYTHON}" -I -B /opt/recipe/install.py

CMD ["python"]
USER 10001:10001
