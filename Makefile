# The release whose headers generated/ comes from.
CUDNN ?= 9.29.0.40
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST_FLAGS ?= -n auto

# Where there is no CUDA driver, NVIDIA's stub of it lets cuDNN say which runtime-compiled engines it would use.
STUB := .stub/lib
WITH_STUB = $(if $(wildcard $(STUB)/libcuda.so.1),LD_LIBRARY_PATH=$(abspath $(STUB))$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH})

# A second release, for the tests of missing functions and of mixed libraries. It shares the first one's cuBLAS.
OLDER_CUDNN ?= 9.19.0.56
OLDER := $(VENV)/cudnn-$(OLDER_CUDNN)
OLDER_LIBRARY := $(OLDER)/nvidia/cudnn/lib/libcudnn.so.9
WITH_OLDER = $(if $(wildcard $(OLDER_LIBRARY)),CUDNN_CY_TEST_OTHER_LIBRARY=$(abspath $(OLDER_LIBRARY)))

.PHONY: run test lint check generate build stub older clean

run: build
	$(WITH_STUB) $(BIN)/python examples/fused_block.py
	$(WITH_STUB) $(BIN)/python examples/backend_convolution.py

test: build
	$(WITH_STUB) $(WITH_OLDER) $(BIN)/pytest $(PYTEST_FLAGS)

# cython-lint runs pycodestyle, which it looks for on the PATH.
lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint $$(git ls-files '*.pyx' '*.pxd' | grep -v '^generated/')
	$(BIN)/mypy -p cudnn_cy
	$(BIN)/mypy examples/*.py benchmarks/*.py

check: $(VENV)/.tools
	$(BIN)/python -m generator generate --check

generate: $(VENV)/.tools
	$(BIN)/python -m generator generate

build: generate $(VENV)/.installed
	$(BIN)/python setup.py --quiet build_ext --inplace

# Needs micromamba. The link has the name under which cuDNN looks for the driver.
stub: $(STUB)/libcuda.so.1
$(STUB)/libcuda.so.1:
	micromamba create --quiet --yes --no-deps --prefix $(abspath .stub/env) --channel conda-forge cuda-driver-dev_linux-64
	mkdir -p $(STUB)
	ln -sf ../env/targets/x86_64-linux/lib/stubs/libcuda.so $@

older: $(OLDER_LIBRARY)
$(OLDER_LIBRARY): | $(VENV)/.tools
	$(BIN)/pip install --quiet --no-deps --target $(OLDER) nvidia-cudnn-cu12==$(OLDER_CUDNN)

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
