PYTHON ?= python3
FUZZ_SECONDS ?= 60
TESTS_AT_ONCE ?= 3
CORE ?= actors base codec ordinary procs protocol
GPU_WHEELS ?= .gpu-wheels
RELEASE ?= b819977
PARALLEL = -n $(TESTS_AT_ONCE) --dist worksteal
INSTALL = -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
CONDA_FORGE = micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --channel conda-forge

# Without bytecode, each of the thousands of processes that tests start would compile meshcore.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-rl docs test test-all test-core gpu-wheels test-gpu lint fuzz bench bench-release bench-gpu load clean

demo: .venv/.meshcore
	.venv/bin/python docs/examples/word_count.py

# It downloads a model of 270 MB. Give the example's own options in ARGS.
demo-rl: .venv/.rl
	.venv/bin/python docs/examples/grpo.py $(ARGS)

# A broken link is an error.
docs: .venv/.docs
	.venv/bin/python -m sphinx --quiet --fresh-env --fail-on-warning --nitpicky docs build/docs

test: .venv/.test
	.venv/bin/python -m pytest $(PARALLEL) -m "not slow and not heavy and not real_gpu"

# Adds the slow tests, and those that need torch, Ray, Kubernetes, atheris, root, much memory or the
# packages in .ci/run.
test-all: test .venv/.test-all .venv-kubernetes .venv-old-torch
	.venv/bin/python -m pytest $(PARALLEL) -m "slow and not heavy and not real_gpu"
	.venv/bin/python -m pytest -m heavy

# The actors and the ways of their code, which differ most between versions of Python. Give PYTHON.
test-core:
	$(PYTHON) -m venv --clear .venv-core
	.venv-core/bin/python $(INSTALL) --editable ".[test-core]"
	.venv-core/bin/python -m pytest $(PARALLEL) $(addprefix tests/,$(CORE))

# Run this where there is a network, and take GPU_WHEELS along. If the machine with the GPU has
# another version of Python, give that as GPU_PYTHON.
gpu-wheels: .venv/bin/python
	.venv/bin/python -m tests.gpu.wheels $(GPU_WHEELS) $(GPU_PYTHON)

# These two need no network. PYTHON must have torch. Its own pytest plugins are left out.
test-gpu: .venv-gpu/.test
	MESHCORE_TEST_GPU=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv-gpu/bin/python -m pytest \
		-p anyio -p timeout -p xdist $(PARALLEL) -rs -o faulthandler_timeout=150 -m "not heavy" tests/gpu

bench-gpu: .venv-gpu/.test
	.venv-gpu/bin/python -m tests.bench.gpu
	.venv-gpu/bin/python -m tests.bench.gpu_weights

lint: .venv/.test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# Each of the four gets FUZZ_SECONDS.
fuzz: .venv/.test-all
	.venv/bin/python -m fuzz.targets frames -max_total_time=$(FUZZ_SECONDS)
	.venv/bin/python -m fuzz.targets handshake -max_total_time=$(FUZZ_SECONDS)
	.venv/bin/python -m fuzz.targets store -max_total_time=$(FUZZ_SECONDS)
	.venv/bin/python -m fuzz.sweep --seconds $(FUZZ_SECONDS)

# meshcore is installed as a user would have it, compiled like its peers, not from the checkout.
bench: bench-release
	.venv-bench/bin/python $(INSTALL) ".[bench]"
	.venv-bench/bin/python $(INSTALL) --no-deps pygtrie torchstore  # which pins a torch for CUDA
	.venv-bench/bin/python tests/bench/run.py --save .venv-bench/results.json
	.venv-bench/bin/python tests/bench/encryption.py
	unshare -rm sh -c 'mount -t tmpfs run /run && exec .venv-bench/bin/python -m tests.bench.replicas'

bench-release: .venv-bench/bin/python
	.venv-bench/bin/python $(INSTALL) .
	.venv-bench/bin/python $(INSTALL) --force-reinstall --no-deps .
	git archive --output .venv-bench/release.tar --prefix release/ $(RELEASE)
	rm -rf .venv-bench/release
	.venv-bench/bin/python $(INSTALL) --no-deps --target .venv-bench/release .venv-bench/release.tar
	.venv-bench/bin/python tests/bench/against_release.py .venv-bench/release

# About 40 minutes.
load: .venv/.test
	.venv/bin/python tests/bench/limits.py
	.venv/bin/python tests/bench/load.py
	.venv/bin/python tests/bench/soak.py

clean:
	rm -rf .venv .venv-bench .venv-core .venv-newest .venv-gpu .gpu-wheels
	rm -rf build .venv-kubernetes .venv-old-torch

.venv/bin/python .venv-bench/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

.venv/.meshcore: pyproject.toml constraints.txt | .venv/bin/python
	.venv/bin/python $(INSTALL) --editable .
	touch $@

.venv/.docs .venv/.rl .venv/.test .venv/.test-all: .venv/.%: pyproject.toml constraints.txt | .venv/bin/python
	.venv/bin/python $(INSTALL) --editable ".[$*]"
	touch $@

.venv-kubernetes:
	$(CONDA_FORGE) etcd kubernetes-client=1.34 kubernetes-server=1.34

# The oldest whose store docs/store.md names.
.venv-old-torch:
	$(CONDA_FORGE) python=3.11 "pytorch=2.3.1=cpu_generic*"

# No constraints: they could replace what that torch was built against.
.venv-gpu/.test: pyproject.toml
	$(PYTHON) -m tests.gpu.environment .venv-gpu $(GPU_WHEELS)
	touch $@
