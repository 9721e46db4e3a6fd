PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test frameworks keras samediff lint docs package benchmark gpu

demo: $(VENV)/.demo
	$(BIN)/python examples/finetune_text.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tests/project/typed_calls.py
	$(BIN)/lint-imports
	$(BIN)/python tools/import_circles.py
	$(BIN)/python tools/generate.py --check
	$(BIN)/python tools/nd4j_names.py --check
	$(BIN)/python tools/foreign_ops.py --check

frameworks: $(VENV)/.frameworks
	$(BIN)/python -m pytest -q tests/interop/with_frameworks.py
	$(BIN)/python -m pytest -q -W default tests/language/with_peft.py

keras: $(VENV)/.keras-test
	$(BIN)/python -m pytest -q tests/formats/keras/with_keras.py
	$(BIN)/python benchmarks/keras_step.py

docs: $(VENV)/.docs
	$(BIN)/python -m mkdocs build --strict --quiet

samediff: $(VENV)/.test $(VENV)/.benchmark
	mvn -B -q -f tools/samediff/pom.xml dependency:copy-dependencies -DoutputDirectory=$(CURDIR)/build/samediff
	javac -proc:none -cp 'build/samediff/*' -d build/samediff/classes tools/samediff/*.java
	$(BIN)/python -m pytest -q tests/with_nd4j/our_*.py tests/with_nd4j/their_*.py

package: $(VENV)/.package
	$(BIN)/python tools/check_package.py

benchmark: $(VENV)/.benchmark
	$(BIN)/python -m pip uninstall --quiet --yes openvino-telemetry
	set -e; for name in run startup first_step corners single_ops peak bandwidth scaling loading fitting steady interop; do $(BIN)/python benchmarks/$$name.py; done

gpu: $(VENV)/.gpu-benchmark
	$(BIN)/python -m pytest -q -n 4 -m gpu
	$(BIN)/python benchmarks/gpu.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
