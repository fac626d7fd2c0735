# The release whose headers generated/ comes from.
CUDNN ?= 9.29.0.40
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST_FLAGS ?= -n auto

# Where there is no CUDA driver, NVIDIA's stub of it lets cuDNN say which runtime-compiled engines it would use.
STUB := .stub/lib
WITH_STUB = $(if $(wildcard $(STUB)/libcuda.so.1),LD_LIBRARY_PATH=$(abspath $(STUB))$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH})

# Two more releases, which share the first one's cuBLAS. `make test` uses one for missing functions and mixed libraries.
OLDER_CUDNN ?= 9.19.0.56
OLDEST_CUDNN ?= 9.1.0.70
LIBRARY := nvidia/cudnn/lib/libcudnn.so.9
OLDER_LIBRARY := $(VENV)/cudnn-$(OLDER_CUDNN)/$(LIBRARY)
OLDEST_LIBRARY := $(VENV)/cudnn-$(OLDEST_CUDNN)/$(LIBRARY)
WITH_OLDER = $(if $(wildcard $(OLDER_LIBRARY)),CUDNN_CY_TEST_OTHER_LIBRARY=$(abspath $(OLDER_LIBRARY)))

# Leaves out the tests that do the same whatever the release.
RETEST = $(WITH_STUB) $(abspath $(BIN))/pytest $(PYTEST_FLAGS) --ignore tests/generator -m "not packaging"
COPY := build/oldest
copy-to = rm -rf $(1) && mkdir -p $(1) && git ls-files -z --cached --others --exclude-standard \
	| tar --null --ignore-failed-read -T - -c | tar -x -C $(1)

# Other environments borrow this one's cuDNN, and the cuBLAS and NVRTC beside it.
WITH_CUDNN = CUDNN_CY_LIBRARY=$(abspath $(wildcard $(VENV)/lib/python*/site-packages/$(LIBRARY)))
USER_VENV := $(abspath build/wheel/venv)
NEWEST_PYTHON ?= 3.15
NEWEST := $(abspath build/newest)
# Those that depend most on the version of Python, since they read bytecode, pickle or call compiled code.
QUICK_TESTS := tests/core tests/tracing tests/test_pickling.py tests/test_public_names.py tests/test_readme.py \
	tests/bindings/test_backend.py tests/bindings/test_surface.py
FRAMEWORKS := $(abspath build/frameworks)
FRAMEWORK_TESTS := tests/interop tests/tracing tests/ops/test_opinfo.py tests/ops/test_like_pytorch.py tests/test_generation.py

.PHONY: run test test-packaging test-libraries test-headers test-wheel test-newest test-frameworks wheel docs
.PHONY: snapshot lint check generate history releases build stub older clean

run: build
	$(WITH_STUB) $(BIN)/python examples/fused_block.py
	$(WITH_STUB) $(BIN)/python examples/backend_convolution.py

test: build
	$(WITH_STUB) $(WITH_OLDER) $(BIN)/pytest -m "not packaging" $(PYTEST_FLAGS)

# These compile the package again, from an sdist, a git URL and other headers.
test-packaging: build
	$(WITH_STUB) $(BIN)/pytest -m packaging $(PYTEST_FLAGS)

# This build, on the older libraries.
test-libraries: build older
	CUDNN_CY_LIBRARY=$(abspath $(OLDER_LIBRARY)) $(RETEST) -k "not interpreter"
	CUDNN_CY_LIBRARY=$(abspath $(OLDEST_LIBRARY)) $(RETEST) -k "not interpreter"

# A copy of the package that is generated from the oldest headers, on their own library and on the newest.
test-headers: export PYTHONPATH := $(abspath $(COPY)):$(abspath $(COPY))/tests
test-headers: $(OLDEST_LIBRARY)
	$(call copy-to,$(COPY))
	cd $(COPY) && $(abspath $(BIN))/python -m generator generate --headers $(abspath $(dir $(OLDEST_LIBRARY))../include)
	cd $(COPY) && CUDNN_CY_CFLAGS=-O0 $(abspath $(BIN))/python setup.py --quiet build_ext --inplace
	cd $(COPY) && CUDNN_CY_LIBRARY=$(abspath $(OLDEST_LIBRARY)) $(RETEST)
	cd $(COPY) && $(RETEST) -k "not interpreter" -p support.releases.lent_properties

# The wheel, in a new environment whose PATH has no compiler.
test-wheel: wheel
	$(BIN)/python -m venv $(USER_VENV)
	PATH=$(USER_VENV)/bin $(USER_VENV)/bin/pip install --quiet --only-binary :all: build/wheel/repaired/*.whl pytest
	PATH=$(USER_VENV)/bin $(WITH_STUB) $(WITH_CUDNN) $(USER_VENV)/bin/python -I -m pytest tests/test_readme.py tests/test_public_names.py

# Needs micromamba.
test-newest: $(VENV)/.tools
	rm -rf $(NEWEST)
	$(call copy-to,$(NEWEST)/source)
	micromamba create --quiet --yes --prefix $(NEWEST)/env --override-channels --channel conda-forge python=$(NEWEST_PYTHON) pip
	$(NEWEST)/env/bin/python -m pip install --quiet numpy ml_dtypes setuptools Cython pytest pytest-xdist hypothesis cloudpickle
	cd $(NEWEST)/source && CUDNN_CY_CFLAGS=-O0 ../env/bin/python setup.py --quiet build_ext --inplace
	cd $(NEWEST)/source && PYTHONPATH=$$PWD:$$PWD/tests $(WITH_STUB) $(WITH_CUDNN) ../env/bin/python -m pytest $(PYTEST_FLAGS) $(QUICK_TESTS)

# What needs PyTorch or JAX and no GPU, on their builds for the CPU. Needs micromamba.
test-frameworks: $(VENV)/.tools
	rm -rf $(FRAMEWORKS)
	$(call copy-to,$(FRAMEWORKS)/source)
	micromamba create --quiet --yes --prefix $(FRAMEWORKS)/env --override-channels --channel conda-forge python=3.12 pip \
		"pytorch >=2.11 cpu*" torchvision timm transformers
	$(FRAMEWORKS)/env/bin/python -m pip install --quiet setuptools Cython pytest pytest-xdist hypothesis expecttest jax
	cd $(FRAMEWORKS)/source && CUDNN_CY_CFLAGS=-O0 ../env/bin/python setup.py --quiet build_ext --inplace
	cd $(FRAMEWORKS)/source && PYTHONPATH=$$PWD:$$PWD/tests CUDNN_CY_ALL_MODELS=1 OMP_NUM_THREADS=1 $(WITH_STUB) $(WITH_CUDNN) \
		../env/bin/python -m pytest $(PYTEST_FLAGS) -m "not gpu" $(FRAMEWORK_TESTS)

# From a copy, so that nothing of an earlier build gets in. auditwheel runs patchelf, which it looks for on the PATH.
wheel: $(VENV)/.tools
	rm -rf build/wheel
	$(call copy-to,build/wheel/source)
	$(BIN)/pip wheel --quiet --no-build-isolation --no-deps --wheel-dir build/wheel build/wheel/source
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir build/wheel/repaired build/wheel/*.whl
	install -D --mode 644 --target-directory dist build/wheel/repaired/*.whl

# The site, in build/site. A warning, such as that of a link to a missing page, fails it.
docs: build
	$(BIN)/mkdocs build --strict --config-file docs/site/mkdocs.yml

# Records the public names and the cimport ABI, which tests/test_public_names.py then keeps from being lost.
snapshot: build
	cd tests && $(abspath $(BIN))/python -m support.compatibility.public_names

# cython-lint runs pycodestyle, which it looks for on the PATH.
lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint $$(git ls-files '*.pyx' '*.pxd' | grep -v '^generated/')
	$(BIN)/mypy -p cudnn_cy
	$(BIN)/mypy examples/*.py benchmarks/*.py
	$(BIN)/mypy benchmarks/suite/*.py
	$(BIN)/mypy docs/site/*.py

check: $(VENV)/.tools
	$(BIN)/python -m generator generate --check

generate: $(VENV)/.tools
	$(BIN)/python -m generator generate

# Records which release introduced each function, from the releases on pip's index that are newer than the record.
history: $(VENV)/.tools
	$(BIN)/python -m generator history

# Every release of cuDNN 9 on pip's index, each into a folder of its own.
releases: $(VENV)/.tools
	$(BIN)/python -m generator releases --out build/releases

build: generate $(VENV)/.installed
	$(BIN)/python setup.py --quiet build_ext --inplace

# Needs micromamba. The link has the name under which cuDNN looks for the driver.
stub: $(STUB)/libcuda.so.1
$(STUB)/libcuda.so.1:
	micromamba create --quiet --yes --no-deps --prefix $(abspath .stub/env) --channel conda-forge cuda-driver-dev_linux-64
	mkdir -p $(STUB)
	ln -sf ../env/targets/x86_64-linux/lib/stubs/libcuda.so $@

older: $(OLDER_LIBRARY) $(OLDEST_LIBRARY)
$(VENV)/cudnn-%/$(LIBRARY): | $(VENV)/.tools
	$(BIN)/pip install --quiet --no-deps --target $(VENV)/cudnn-$* nvidia-cudnn-cu12==$*

$(VENV)/.tools: Makefile requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet nvidia-cudnn-cu12==$(CUDNN) nvidia-cuda-nvrtc-cu12 --requirement requirements-dev.txt
	touch $@

# An editable install would compile everything a second time, so the checkout is put on the path instead.
$(VENV)/.installed: $(VENV)/.tools
	echo "$(CURDIR)" > "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/cudnn-cy.pth"
	printf '#!/bin/sh\nexec "%s" -m cudnn_cy "$$@"\n' "$(abspath $(BIN))/python" > $(BIN)/cudnn-cy
	chmod +x $(BIN)/cudnn-cy
	touch $@

clean:
	rm -rf build dist *.egg-info
	find cudnn_cy generated -name '*.so' -delete
