BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 3 --dist worksteal --ignore tests/test_spark.py

.PHONY: help run iris delays large test test-slow spark lint bench pins

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-9s %s\n", $$1, $$2 }' Makefile

run: install-examples build/data/wine ## Reduce the wine data, then train a classifier on it
	$(BIN)/lda-stage run configs/wine.yaml
	$(BIN)/python -m pipeline.train build/wine --plot build/wine-regions.png
	@echo "Look at build/wine/current/report.html, or run: $(BIN)/lda-stage show build/wine"

iris: install-examples build/data/iris ## Reduce iris from 4 features to 2, and show the model
	$(BIN)/lda-stage run configs/iris.yaml
	$(BIN)/lda-stage show build/iris

delays: install-dev build/data/delays ## Reduce a year of flights, with categories and missing values, and train on them
	$(BIN)/lda-stage run configs/delays.yaml
	$(BIN)/python -m pipeline.train build/delays

large: install-examples build/data/synthetic ## Reduce 2.6 GB of synthetic rows, out of core
	$(BIN)/lda-stage plan configs/synthetic.yaml
	$(BIN)/lda-stage run configs/synthetic.yaml

test: install-dev ## Run the tests, except those marked slow
	$(PYTEST) -m "not slow"

test-slow: install-dev ## Run the tests marked slow
	$(PYTEST) -m slow

spark: install-dev-spark ## Test against a real Spark, which needs 500 MB and Java 17
	$(BIN)/pytest -q tests/test_spark.py

lint: install-dev ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install-dev-bench ## Time the stage beside its peers; SUITES="peers nightly" picks some
	$(BIN)/python -m benchmarks $(SUITES)

pins: install-dev-spark install-dev-bench ## Write the installed versions to constraints.txt
	$(BIN)/pip freeze --exclude-editable > constraints.txt

install-%: FORCE
	@PYTHON='$(PYTHON)' sh scripts/install.sh $*

build/data/%: | install-examples
	$(BIN)/python -m pipeline.prepare $* $@

FORCE:
