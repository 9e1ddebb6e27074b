PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The extra that suits NVIDIA's driver, or nothing where there is none.
CUDA := $(shell $(PYTHON) -c "import runpy; v = runpy.run_path('backends/cuda/versions.py'); \
	print(v['EXTRAS'][v['newest_cuda']()] if v['driver_version']() else '')" 2>/dev/null)
# The vulkan extra, where there is a GPU to render with and glibc is new enough for its wheel.
VULKAN := $(shell $(PYTHON) -c "import glob, platform; name, version = platform.libc_ver(); \
	print('vulkan' * (name == 'glibc' and [*map(int, version.split('.')[:2])] >= [2, 34] \
	and bool(glob.glob('/dev/dri/renderD*') + glob.glob('/dev/dxg'))))" 2>/dev/null)

.PHONY: demo test lint benchmark

demo: $(VENV)/$(or $(CUDA),$(VULKAN),base).installed
	$(BIN)/python examples/diffusion.py --optimizer adam

test: $(VENV)/dev.installed $(if $(filter cuda12,$(CUDA)),$(VENV)/cuda12.installed) $(VULKAN:%=$(VENV)/%.installed)
	$(BIN)/python -m pytest -n 2 --dist loadfile

# The repository's root is the package, so mypy has to find it under the package's name.
lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(VENV)/mypy && ln -sfn "$(CURDIR)" $(VENV)/mypy/gradkiln
	cd $(VENV)/mypy && ../bin/mypy --config-file "$(CURDIR)/pyproject.toml" -p gradkiln

benchmark: $(VENV)/dev.installed $(VENV)/peers.installed
	$(BIN)/python -m benchmarks.training.mlps

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter base,$*),,[$*])"
	touch $@
