PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c ci/constraints.txt

.PHONY: demo test check lowest pins

demo: .venv/.base  ## Replay the incident through the real services
	@$(BIN)/tellwhy demo

test: .venv/.dev  ## Run every test, four at a time, as most of them wait for a server
	@# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the source again.
	@$(BIN)/python -m compileall -q lint_rules services telemetry
	$(BIN)/python -m pytest -q -rfEs -n 4 --dist worksteal

check: .venv/.dev  ## Style, types and our own guardrails
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/tellwhy lint

lowest: .venv/.dev  ## Run the library beside its neighbours, on the lowest and the newest versions
	$(BIN)/python ci/lowest.py

pins:  ## Pin the newest versions that resolve; needs uv
	uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-header --no-annotate \
		--upgrade pyproject.toml ci/dev-requirements.txt -o ci/constraints.txt

.venv/.base: pyproject.toml ci/constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tellwhy needs Python 3.11 or newer: make PYTHON=python3.13")'
	@echo "Installing into .venv ..." >&2
	@test -d .venv || $(PYTHON) -m venv .venv
	@$(INSTALL) -e .
	@touch $@

.venv/.dev: .venv/.base ci/dev-requirements.txt
	@$(INSTALL) -e '.[apprise,grpc,postgres,posthog,redis]' -r ci/dev-requirements.txt
	@touch $@
