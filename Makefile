# Every target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNELS := ggnet/backend/cpu/kernels
SOURCES := pyproject.toml setup.py $(wildcard $(KERNELS)/*.c $(KERNELS)/*.h scripts/ggml/*) scripts/build_ggml.py
listed = $(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']$1, sep='\n')"
requirements = $(call listed,['optional-dependencies']['$1'])

from_conda_forge = micromamba create --quiet --yes --channel conda-forge --prefix
needs = $(VENV)/.installed $(VENV)/.$1

.PHONY: demo test test-quick test-all test-hub docs lint vulkan tensorflow llama-cpp lavapipe sanitize fuzz
.PHONY: wheels check-wheels dist bench clean
# Two installs at once would write into the same environment.
.NOTPARALLEL:

demo: $(call needs,examples)
	$(BIN)/python examples/digits.py

# A few minutes: no Vulkan, no other framework and few new processes.
test test-quick:
	$(MAKE) test-all ARGS='-m "not slow and not hub" $(ARGS)'

# The workers share the cores, so their idle threads must not spin.
test-all: $(call needs,test)
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

# Real pretrained models, about 1.2 GB from the Hugging Face hub.
test-hub: $(call needs,test)
	$(BIN)/pytest -q -m hub tests/pretrained tests/test_project.py $(ARGS)

# The site, in build/docs/html. It runs the tutorials, and one downloads a model.
docs: $(call needs,docs)
	$(BIN)/python docs/tools/build_site.py $(ARGS)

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
	$(from_conda_forge) $(abspath $(VENV))/llama 'llama.cpp=9222=cpu*'

# A software driver for Vulkan that is newer than Debian 12's, and compiles shaders sooner.
lavapipe: $(VENV)/lavapipe/lib/libvulkan_lvp.so

$(VENV)/lavapipe/lib/libvulkan_lvp.so: | $(BIN)/python
	$(from_conda_forge) $(abspath $(VENV))/lavapipe mesa-lavapipe=26.2

# Vectors of 4, 8 and 16 floats are those of NEON, AVX2 and AVX-512; any CPU can run all three this way.
sanitize: $(call needs,test) $(foreach lanes,4 8 16,build/sanitized-$(lanes).so)
	set -e; for lanes in 4 8 16; do \
		LD_PRELOAD=$$($(CC) -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 OMP_WAIT_POLICY=passive \
		GGNET_KERNELS=build/sanitized-$$lanes.so $(BIN)/pytest -q --capture=sys tests/backend/test_kernels.py; \
	done

build/sanitized-%.so: $(SOURCES)
	mkdir -p build
	$(CC) -shared -fPIC -Og -g1 -std=gnu11 -fopenmp-simd -Wall -Wextra -Werror -Wno-psabi -DLANES=$* \
		-DHEADER_CRC=$$($(PYTHON) -c "import zlib; print(zlib.crc32(open('$(KERNELS)/kernels.h', 'rb').read()))")u \
		-fsanitize=address,undefined -fno-sanitize-recover=all $(KERNELS)/*.c -lm -o $@

# The fuzzers of the tests, for about two hours of one core. ARGS="--paths tuned portable vulkan" adds Vulkan.
fuzz: $(call needs,test)
	GGNET_FUZZ=20 $(BIN)/pytest -q tests/fuzz
	$(BIN)/python -m tests.fuzz.damage --files 100000
	$(BIN)/python -m tests.fuzz --models 20000 $(ARGS)

wheels:
	scripts/build-wheel $(PYTHON)

check-wheels: wheels
	scripts/check-wheel $(PYTHON)
	scripts/check-neon $(PYTHON)

PYTHONS ?= $(PYTHON)
dist:
	scripts/check-dist $(PYTHONS)

bench: $(call needs,bench)
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs ggnet, which compiles ggml and the kernels.
$(VENV)/.installed: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(foreach extra,examples test docs lint bench,$(VENV)/.$(extra)): $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(call requirements,$*) > $@.txt
	$(if $(filter test docs bench,$*),$(call requirements,pretrained) >> $@.txt)
	$(call listed,['dependencies']) >> $@.txt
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
