PYTHON ?= python3
BIN := .venv/bin
# uv finds the Python of .python-version, or downloads it. It is itself installed from PyPI.
UV := .venv-uv/bin/uv
INSTALL := $(UV) pip install --quiet --build-constraints pins/development.txt
# An editable install leaves this out.
COMPILE := -m compileall -q core export edge coordinator firmware-sim
PIN := $(UV) pip compile --quiet --upgrade --no-header --no-annotate pyproject.toml

.PHONY: install demo test bench pins

install: .venv/installed

# Outside the clone, or pyenv would demand the version in .python-version.
$(UV):
	cd / && $(PYTHON) -m venv '$(CURDIR)/.venv-uv'
	.venv-uv/bin/python -m pip install --quiet --constraint pins/development.txt uv

.venv/installed: pyproject.toml pins/development.txt .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	$(INSTALL) --python .venv --constraints pins/development.txt --compile-bytecode \
		--editable '.[train,firmware]' --group test --group lint
	$(BIN)/python $(COMPILE)
	touch $@

demo: install
	$(BIN)/coordinator demo $(DEMO)

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2

.venv-bench/installed: pyproject.toml pins/bench.txt .python-version | $(UV)
	$(UV) venv --quiet --clear .venv-bench
	$(INSTALL) --python .venv-bench --constraints pins/bench.txt --compile-bytecode \
		--editable '.[edge]' --group bench
	touch $@

bench: .venv-bench/installed
	.venv-bench/bin/python $(COMPILE)
	.venv-bench/bin/python benchmarks/speed.py

# Pins the latest release of every package that pyproject.toml allows, indirect ones included.
pins: | $(UV)
	$(PIN) --universal --python-version 3.14 --all-extras --group build --group test --group lint \
		--output-file pins/development.txt
	$(PIN) --python-version 3.11 --python-platform linux --group bookworm --group test \
		--output-file pins/bookworm.txt
	$(PIN) --universal --python-version 3.14 --extra edge --group bench --output-file pins/bench.txt
