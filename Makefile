# Each target does its own set-up, in .venv. It needs Python 3.10+, and Docker, Podman or Linux.
# `make PYTHON=...` names the Python; otherwise one is looked for.

BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: help demo test test-unit lint bench soak crash-test fuzz test-builds test-cgroup2 test-kubernetes
.PHONY: test-docker28 test-podman5 test-aarch64 failover-test test-windows
.PHONY: test-large-files test-image test-image-embedded test-snapshots test-tools test-open-webui

help:  ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "make %-16s %s\n", $$1, $$2 }' Makefile

demo: .venv/.package  ## Run the demo
	@$(BIN)/python scripts/ensure-engine
	@$(BIN)/kernelpool demo
	@printf '\nTo have the kernelpool command in this shell:  . .venv/bin/activate\n'

# As in tests/conftest.py. Only Linux can supply the host base; elsewhere the default one is pulled.
TEST_BASE = $(if $(filter Linux,$(shell uname)),host)

test: test-tools  ## Run the tests
	options=$$($(BIN)/python scripts/ensure-engine --for-tests) && \
	export KERNELPOOL_BASE=$(TEST_BASE) && \
	$(MAKE) -j 2 test-image test-image-embedded && \
	$(MAKE) test-snapshots && \
	$(BIN)/python -m pytest -n 4 -m "not slow" $$options

# It leaves out the tests of third-party clients, whose imports are slow.
test-unit: .venv/.dev  ## Run the tests that need no engine and no root
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest -q -rfE -m "not slow" \
	  -p asyncio -p timeout -p support.unit_only \
	  --ignore tests/protocols --ignore tests/recipes --ignore tests/server/test_schema.py

test-builds: test-tools  ## Test a custom image, a push and each Python
	$(BIN)/python -m pytest -n 2 -m slow

lint: .venv/.dev  ## Check style, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

.PHONY: docs pins
docs: .venv/.dev  ## Build the manual into site/
	$(BIN)/mkdocs build --strict

pins:  ## Pin the development dependencies, with uv; OPTIONS=--upgrade moves them
	echo '.[all,inspect]' | uv pip compile - --group dev --universal --python-version 3.10 \
	  --no-emit-package kernelpool --no-annotate --custom-compile-command "make pins" \
	  --quiet -o constraints.txt $(OPTIONS)

bench: .venv-bench/.made test-tools  ## Run the benchmarks
	.venv-bench/bin/python -m benchmarks $(PARTS)

# Its own environment, so that the bare kernel has the same packages as the sandbox.
.venv-bench/.made: pyproject.toml kernel_image/requirements.txt .venv/.made
	$(BIN)/python -m venv .venv-bench
	$(BIN)/python -m pip --python .venv-bench/bin/python install --quiet \
	  -c kernel_image/requirements.txt -e '.[server,s3]' --group bench
	@touch $@

soak: .venv/.dev  ## Run a long mixed load, and look for leaks
	$(BIN)/python tests/slow/soak.py

test-large-files: .venv/.dev  ## Analyse 5 GB in a 512 MiB sandbox; it needs 25 GB of disk
	FULL_SIZE=1 $(BIN)/pytest --timeout=3000 tests/large_files/test_analysis.py

crash-test: test-tools  ## Kill a service 300 times, and look for lost work; as root. Also STORE=bucket
	PYTHONPATH=tests $(BIN)/python -m support.crashes $(or $(KILLS),300) 1 $(or $(STORE),folder)

failover-test: test-tools  ## Kill, pause, cut off and restart three replicas under 64 clients; as root
	PYTHONPATH=tests unshare --net $(BIN)/python -m support.failover

fuzz: .venv/.dev  ## Fuzz what the host reads from a sandbox
	$(BIN)/python tests/slow/fuzz_frames.py

test-docker28: test-tools  ## Test on Docker 28 and a stand-in for the default base, as root
	tests/slow/docker28/run

test-cgroup2: .venv/.dev  ## Run the tests of the limits on cgroup v2
	tests/slow/qemu/run cgroup2

test-podman5: .venv/.dev  ## Test Podman 5 on cgroup v2, with and without root
	tests/slow/qemu/run podman

test-aarch64: .venv/.dev  ## Run a kernel on an emulated aarch64 machine, as root
	tests/slow/qemu/run aarch64

test-kubernetes: .venv/.dev  ## Run the tests on a one-node cluster, as root
	tests/slow/kubernetes/run

test-windows: .venv/.dev  ## Run the HTTP client on Windows' Python; it needs Wine and micromamba
	$(BIN)/python -m pytest -m slow tests/server/test_windows.py

test-open-webui: test-tools  ## Drive Open WebUI in a browser against a service, as root
	tests/slow/open_webui/run

# Built ahead, so that no test's time limit has to cover a build.
test-image:
	$(BIN)/kernelpool image build
test-image-embedded:
	[ "$$(uname) $$(id -u)" != "Linux 0" ] || $(BIN)/kernelpool image build --backend oci
test-snapshots:
	$(BIN)/python -c 'import kernelpool as k; [k.Pool(warm=0, preload=p).close() for p in (None, ())]'

test-tools: .venv/.dev
	scripts/install-test-tools

.venv/.made:
	@$(BIN)/python -m pip --version >/dev/null 2>&1 || { \
	  python=$$(sh scripts/find-python "$(PYTHON)") && echo "$$python -m venv .venv" && \
	  "$$python" -m venv .venv; }
	$(BIN)/python -m pip install --quiet --disable-pip-version-check "pip>=25.1"
	@touch $@

.venv/.package: pyproject.toml .venv/.made
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt .venv/.made
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e . --group dev -c constraints.txt
	@touch $@ .venv/.package
