PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

# Two processes suit the smallest machine. Reordering would leave the slowest files for one of them at the end.
PYTEST = $(BIN)/pytest --numprocesses $(or $(JOBS),2) --dist loadfile --no-loadscope-reorder
# Libraries are compiled when they are first imported, since most of their files never are.
INSTALL = $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# Notebooks, tests and benchmarks also import ONNX Runtime themselves.
export ORT_DISABLE_TELEMETRY ?= 1

.PHONY: lab test test-oldest bench

lab: $(VENV)/.lab
	$(BIN)/jupyter lab notebooks/tour.ipynb

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(PYTEST)

# The tests again, with each dependency at the oldest version that pyproject.toml allows.
# Of the browser's tests, one is enough to show that the widgets work on ipywidgets 7.
test-oldest: ONE_BROWSER_TEST = test_minilm_from_the_magic
test-oldest: VENV = .venv-oldest
test-oldest:
	$(PYTHON) -m venv $(VENV)
	sed -n 's/^    "\(.*\)>=\(.*\)",$$/\1==\2/p' pyproject.toml > $(VENV)/oldest.txt
	echo 'jupyterlab-widgets<3' >> $(VENV)/oldest.txt # the front end of ipywidgets 7
	$(INSTALL) --constraint $(VENV)/oldest.txt --editable ".[test]"
	$(PYTEST) --ignore tests/browser
	$(BIN)/pytest tests/browser/test_jupyterlab.py -k $(ONE_BROWSER_TEST)

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/run.py $(AREAS)

# One stamp per extra, so that each command installs only what it needs.
$(VENV)/.%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable ".[$*]"
	touch $@
