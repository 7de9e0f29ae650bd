PYTHON ?= python3
BIN := .venv/bin
# The lessons need less than the tests, one of whose packages is built with a C compiler.
LESSONS := venv-lessons
READY := venv-tests
# Two test processes of one thread each get more from two cores than one of two threads. ARGS="-n 0" turns that off.
PYTEST := PATH="$(CURDIR)/$(BIN):$$PATH" RLVR_PROFILE=smoke OMP_NUM_THREADS=1 \
	$(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder

.PHONY: run lab test test-full lint notebooks setup $(LESSONS) $(READY)

# The course, headless. For example: make run ARGS="01 06 --profile smoke"
run: $(LESSONS)
	$(BIN)/rlvr-lab run $(ARGS)

lab: $(LESSONS)
	$(BIN)/rlvr-lab lab $(ARGS)

test: $(READY)
	$(PYTEST) -m "not full" --nbmake --nbmake-timeout=600 $(ARGS)

test-full: $(READY)
	$(PYTEST) -m full $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rerun lessons at `laptop` and keep their outputs. For example: make notebooks ARGS=03
notebooks: $(READY)
	$(BIN)/python scripts/refresh_notebooks.py $(ARGS)

setup: $(READY)

# This returns at once when .venv is up to date. A working .venv is kept, unless PYTHON names another Python.
$(LESSONS) $(READY): venv-%:
	@command -v $(firstword $(PYTHON)) >/dev/null || { echo "There is no $(PYTHON) here, so name a Python, as in: make PYTHON=python3.12 lab" >&2; exit 1; }
	@$(PYTHON) scripts/setup_venv.py $* $(if $(filter command line,$(origin PYTHON)),--named)
