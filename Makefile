# Every target sets up its own environment. docs/development.md describes the targets and variables.
MODEL       = HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT      = Explain in two sentences why the sky is blue.
TORCH      ?= 2.13.0
EXECUTORCH ?= 1.5.1
override REQUIRE_GPU := $(filter-out 0,$(REQUIRE_GPU))
export REQUIRE_GPU

ifdef PYTHON
VENV    = .venv-overlay
PREPARE = "$(PYTHON)" .ci/prepare.py $(VENV)
else
VENV    = .venv
PREPARE = python3 .ci/prepare.py $(VENV) --torch "$(TORCH)"
endif
BIN   = $(VENV)/bin
FLASH = --flash-attn "$(FLASH_ATTN)" $(if $(REQUIRE_GPU),--require-gpu)

.PHONY: run test test-slow test-all lint bench clean
.NOTPARALLEL:

# Through the environment, so that neither make nor the shell interprets the prompt.
unexport PROMPT
run: export PROMPT_TEXT := $(value PROMPT)
run:
	@$(PREPARE)
	@$(BIN)/fa-models generate $(ARGS) -- "$(MODEL)" "$$PROMPT_TEXT"

test:
	@$(PREPARE) --extras test $(FLASH)
	$(BIN)/python -m pytest -m "not slow" $(ARGS)

test-slow:
	@$(PREPARE) --extras test executorch --pin "executorch==$(EXECUTORCH)" $(FLASH)
	$(BIN)/python -m pytest -m slow $(ARGS)

test-all: test test-slow

lint:
	@$(PREPARE) --extras test
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy -p fa_models

bench:
	@$(PREPARE) --extras bench
	$(BIN)/fa-models bench "$(MODEL)" $(ARGS)

clean:
	rm -rf .venv .venv-overlay build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache
	rm -f modeling_common/kernels/cpu/_native*.so
	find models modeling_common scripts tests -name __pycache__ -prune -exec rm -rf {} +
