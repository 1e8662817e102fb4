# The default image. `kernelpool image build` runs this with no network, after it has put the
# wheels of requirements.txt into wheels/, beside this file.
ARG BASE=python:3.12-slim
FROM ${BASE}

# These come before the large layers, as some storage drivers walk the whole tree at each step.
ARG PYTHON=python
ENV LANG=C.UTF-8 MPLCONFIGDIR=/opt/matplotlib SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt
CMD ["python"]
USER 0:0

COPY . /opt/recipe
RUN "${PYTHON}" -I -B /opt/recipe/install.py

USER 10001:10001
