# Each target first installs what it needs, into a virtual environment of the project's own.
# A version for uv to find or download, or the path of an interpreter.
PYTHON := $(shell cat .python-version)
VENV ?= .venv
# Passed on to the tests, the benchmarks or the soak.
ARGS ?=
FILES ?= README.md LICENSE $(wildcard docs/concepts/guarantees.md)

BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)
# Without bytecode, every runner compiles the project again as it starts.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help install demo serve test test-quick lint docs docs-serve bench soak

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 16

install: $(VENV)/has-dev ## Install all that the tests and linters need

demo: $(VENV)/has-example ## Analyse text files on local Ray: make demo FILES="a.txt b.txt"
	$(BIN)/python manage.py demo $(FILES)
	$(BIN)/python manage.py run_pipeline $(FILES)

serve: $(VENV)/has-example ## Run the example site and its admin, with a worker and traffic
	$(BIN)/python -m example_project.serve $(ARGS)

test: install ## Test on PostgreSQL and SQLite
	$(BIN)/python -m tests.run $(ARGS)

test-quick: install ## Run the tests that need neither Ray nor a browser, in about two minutes
	$(BIN)/python -m tests.run --quick $(ARGS)

lint: install ## Check style, types, import layers and migrations
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	DATABASE_URL=sqlite://:memory: $(BIN)/python manage.py makemigrations --check --dry-run

docs: $(VENV)/has-docs ## Build the manual in build/docs. A broken link or anchor fails the build
	$(BIN)/zensical build --clean --strict

docs-serve: $(VENV)/has-docs ## Serve the manual on localhost, and rebuild it when a page changes
	$(BIN)/zensical serve $(ARGS)

bench: install ## Compare with other queues: make bench ARGS="drain latency"
	$(BIN)/python -m benchmarks.install
	$(BIN)/python -m benchmarks $(ARGS)

soak: install ## Run work while processes are killed, and check that none is lost
	$(BIN)/python -m tests.soak $(ARGS)

$(VENV)/has-%: pyproject.toml uv.lock .python-version
	@echo "Installing the dependency group '$*' into $(VENV)"
	@scripts/install '$*' '$(VENV)' '$(PYTHON)'
	@touch $@

-include docker/docker.mk
