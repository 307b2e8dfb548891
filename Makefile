PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-libero lint opengl

demo: $(READY) opengl
	$(BIN)/dejavla demo --out runs/demo --overwrite

test: $(READY) opengl
	$(BIN)/pytest -q

# Apart from the other tests, since LIBERO takes 1.5 GB.
test-libero: $(READY) opengl
	[ -d .venv/libero ] || tests/sim/install_libero.sh $(BIN)/python .venv/libero
	PYTHONPATH=$(CURDIR)/.venv/libero $(BIN)/pytest -q tests/sim/test_libero.py

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[all,dev]'
	touch $@

# Only root can install it, as in a container. Anyone else is told by dejavla what is missing.
opengl:
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && ! ldconfig -p | grep -q libEGL_mesa; then \
		apt-get update -qq && apt-get install -qq -y libegl1 libgl1 libgl1-mesa-dri; \
	fi
