PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
KIT := runs/gpu-kit
KIT_PYTHON ?= 3.12
CIFAR10 ?= $(or $(wildcard $(KIT)/cifar10.npz),cifar10)
# Without .venv: the machine's own Python and PyTorch, and the kit for what they lack.
ANY_PYTHON := $(if $(wildcard $(INSTALLED)),$(BIN)/python,PYTHONPATH=$(CURDIR):$(CURDIR)/$(KIT)/packages $(PYTHON))

.PHONY: demo test test-slow lint docs reference install benchmark-gpu gpu-kit

demo: $(INSTALLED)
	$(BIN)/rsbench run --config examples/demo.toml --out runs/demo

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow" --durations 15

test-slow: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m slow -rs --durations 15

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	rm -rf build/manual && mkdir -p build/manual
	cp -R README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs examples results build/manual
	$(BIN)/mkdocs build --strict

reference: $(INSTALLED)
	$(BIN)/python docs/reference.py

benchmark-gpu:
	OMP_NUM_THREADS=1 $(ANY_PYTHON) -m pytest --numprocesses logical --maxprocesses 8 --dist worksteal -m "not slow" \
		tests/test_real_device.py tests/test_devices.py tests/test_waits.py
	$(ANY_PYTHON) -m benchmarks.cost.gpu --cifar10 "$(CIFAR10)" --out runs/benchmark-gpu

gpu-kit: $(INSTALLED)
	$(BIN)/pip install --upgrade --no-compile --target $(KIT)/packages --only-binary :all: \
		--python-version $(KIT_PYTHON) --platform manylinux2014_x86_64 pydantic
	$(BIN)/pip install --upgrade --no-compile --target $(KIT)/packages --no-deps pyautoattack torchattacks
	rm -rf $(KIT)/packages/pyautoattack/examples # 44 MiB of weights
	$(BIN)/python -m benchmarks.cost.gpu --cifar10 "$(CIFAR10)" --pack $(KIT)/cifar10.npz

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[autoattack,corruptions,dev,hf,keras,onnx,slurm,tables,timm,torchattacks,trees]'
	touch $@
