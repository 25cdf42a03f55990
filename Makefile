# Every target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNELS := ggnet/backend/cpu/kernels
SOURCES := pyproject.toml setup.py $(wildcard $(KERNELS)/*.c $(KERNELS)/*.h scripts/ggml/*) scripts/build_ggml.py
listed = $(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']$1, sep='\n')"
requirements = $(call listed,['optional-dependencies']['$1'])

.PHONY: demo test test-quick test-hub lint vulkan tensorflow llama-cpp sanitize fuzz wheels check-wheels dist bench clean

demo: $(VENV)/.examples
	$(BIN)/python examples/digits.py

# The workers share the cores, so their idle threads must not spin.
test: $(VENV)/.test
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile $(ARGS)

# A few minutes: no Vulkan, no other framework and no new process.
test-quick:
	$(MAKE) test ARGS='-m "not slow and not hub" $(ARGS)'

# Real pretrained models, about 1.2 GB from the Hugging Face hub.
test-hub: $(VENV)/.test
	$(BIN)/pytest -q -m hub tests/pretrained $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q --noconftest tests/test_structure.py

vulkan: $(VENV)/.installed
	scripts/install-vulkan-ggml $(BIN)/python

tensorflow: $(VENV)/.tensorflow

llama-cpp: $(VENV)/llama/bin/llama-perplexity

$(VENV)/llama/bin/llama-perplexity: | $(BIN)/python
	micromamba create --quiet --yes --prefix $(abspath $(VENV))/llama --channel conda-forge 'llama.cpp=9222=cpu*'

# Vectors of 4, 8 and 16 floats are those of NEON, AVX2 and AVX-512; any CPU can run all three this way.
sanitize: $(VENV)/.test $(foreach lanes,4 8 16,build/sanitized-$(lanes).so)
	set -e; for lanes in 4 8 16; do \
		LD_PRELOAD=$$($(CC) -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 OMP_WAIT_POLICY=passive \
		GGNET_KERNELS=build/sanitized-$$lanes.so $(BIN)/pytest -q --capture=sys tests/backend/test_kernels.py; \
	done

build/sanitized-%.so: $(SOURCES)
	mkdir -p build
	$(CC) -shared -fPIC -O1 -g -std=gnu11 -fopenmp-simd -Wall -Wextra -Werror -Wno-psabi -DLANES=$* \
		-DHEADER_CRC=$$($(PYTHON) -c "import zlib; print(zlib.crc32(open('$(KERNELS)/kernels.h', 'rb').read()))")u \
		-fsanitize=address,undefined -fno-sanitize-recover=all $(KERNELS)/*.c -lm -o $@

# The fuzzers of `make test`, for about an hour. Without Vulkan, pass ARGS="--paths tuned portable".
fuzz: $(VENV)/.test
	GGNET_FUZZ=20 $(BIN)/pytest -q tests/fuzz
	$(BIN)/python -m tests.fuzz --models 10000 $(ARGS)

wheels:
	scripts/build-wheel $(PYTHON)

check-wheels: wheels
	scripts/check-wheel $(PYTHON)
	scripts/check-neon $(PYTHON)

PYTHONS ?= $(PYTHON)
dist:
	scripts/check-dist $(PYTHONS)

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs ggnet, which compiles ggml and the kernels, and then one of its extras.
$(VENV)/.installed: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.examples $(VENV)/.test $(VENV)/.lint $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(VENV)/.installed
	$(call requirements,$*) > $@.txt
	$(if $(filter test bench,$*),$(call requirements,pretrained) >> $@.txt)
	$(BIN)/python -m pip install --quiet --requirement $@.txt
	touch $@

# Some of the oracle's scripts import ggnet from the checkout, so they need its dependencies too.
$(VENV)/.tensorflow: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv $(VENV)/tensorflow
	$(call requirements,tensorflow) > $@.txt
	$(call listed,['dependencies']) >> $@.txt
	$(VENV)/tensorflow/bin/python -m pip install --quiet --requirement $@.txt
	touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info $(KERNELS)/*.so ggnet/backend/lib
