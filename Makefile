PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet
CARD := $(shell nvidia-smi -L 2>/dev/null | grep -m1 '^GPU')
# With a GPU, vLLM's own pins decide the versions.
LOCKED := $(if $(CARD),,--constraint requirements.lock)
CPU_TORCH := torch==2.13.0+cpu
OUT ?= answer.wav
QUESTION := What is the capital of France, and what is it known for?
# Without a card, Triton's kernels run under its interpreter, which needs a process of its own.
INTERPRET := $(if $(CARD),,TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=)
TRITON_TESTS := -o python_files='test_triton_*.py'
IN_PAIRS := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal
NO_TRITON := $(if $(CARD),,--ignore-glob='*/test_triton_*.py')
# Heavy tests that need little memory and no spare core, and so can run two at a time.
PAIRED := tests/profiling tests/kernels tests/model_defs/test_conformance.py tests/test_docs.py
QUICK := tests/scheduler tests/runtime/audio tests/runtime/api tests/model_defs/text tests/test_docs.py
comma := ,
# For each model, an expression that picks its parity tests.
PARITY_minicpm-o := minicpm or voice_analysis or token2wav or hift
PARITY_moshi := (mimi or moshi) and not personaplex_equals
PARITY_personaplex := (mimi or moshi) and not moshi_equals
PARITY_easymagpie := magpie
PARITY_voicechat := voicechat
REFERENCES := stepaudio2-minicpmo==0.1.1 s3tokenizer==0.3.0 sglang-omni==0.1.9 vllm-omni==0.30.0 torchaudio==2.11.1 \
	moshi==0.2.13 nemo-toolkit==3.0.0 flashinfer-python==0.6.18.post1 pipecat-ai==1.19.0

.PHONY: talk serve test-quick test test-full lint lock bench parity references gpu-bundle gpu-check resolve-arm

# The shell reads IN and OUT from the environment, so that a file's name is never taken for a command.
talk: export ANSWER := $(value OUT)
talk: export RECORDING := $(value IN)
talk: .venv/.run
ifndef IN
	@mkdir -p build
	$(BIN)/antiphon say "$(QUESTION)" --voice en_US-john-medium --seed 0 -o build/question.wav
endif
	$(BIN)/antiphon talk --output="$$ANSWER" -- "$${RECORDING:-build/question.wav}"

serve: .venv/.run
	$(BIN)/antiphon serve $(FLAGS)

# Needs no network, weights or reference packages.
test-quick: .venv/.test
	HF_HUB_OFFLINE=1 $(IN_PAIRS) -m "not full" $(NO_TRITON) $(QUICK)

test: lint gpu-bundle references
	$(IN_PAIRS) -m "not full" $(NO_TRITON)
	$(if $(CARD),,$(INTERPRET) $(IN_PAIRS) -m "not full" $(TRITON_TESTS))

test-full: test resolve-arm build/clients build/llama
	$(PIP) $(LOCKED) --editable ".[ray]"
	$(IN_PAIRS) -m full $(NO_TRITON) $(PAIRED)
	$(BIN)/pytest -q -m full $(NO_TRITON) $(addprefix --ignore=,$(PAIRED))
	$(if $(CARD),,$(INTERPRET) $(IN_PAIRS) -m full $(TRITON_TESTS))
	$(if $(CARD),,$(INTERPRET) $(IN_PAIRS) -m "not full" $(TRITON_TESTS) --backwards)

# mypy and import-linter cannot follow the folders' mapping onto one package, so they read a copy laid out as installed.
lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint && cp -R runtime build/lint/antiphon
	cp -R kernels model_defs profiling scheduler build/lint/antiphon/
	cd build/lint && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p antiphon
	cd build/lint && ../../$(BIN)/lint-imports --no-cache ../../pyproject.toml

# Stage by stage against independent code, on the CPU in float32. Without WEIGHTS, on a small random checkpoint.
parity: export PARITY_WEIGHTS := $(value WEIGHTS)
parity: .venv/.test references
	$(if $(PARITY_$(MODEL)),,$(error name a model that has parity tests: MODEL=minicpm-o or moshi or personaplex or easymagpie or voicechat))
	$(BIN)/pytest -v -s -m parity -k "$(PARITY_$(MODEL))" tests/model_defs

bench: .venv/.test references build/llama build/released
	for name in voice host serve isolation waves kernels precision policy token2wav mimi codecs; do $(BIN)/antiphon bench $$name || exit; done

references: build/references

# Oracles and peers. Some of them pin torch or list 80 dependencies, so they stay out of the environment.
build/references: Makefile | .venv/.pip
	rm -rf $@
	$(PIP) --no-deps --no-compile --ignore-requires-python --only-binary :all: --target $@ $(REFERENCES)

# Stock clients of the server, and the browser's driver. Their pins stay out of the environment.
build/clients: tests/support/clients/requirements.txt | .venv/.pip
	rm -rf $@ $@.part
	$(PIP) --target $@.part --requirement $<
	$(PIP) --target $@.part --no-deps pipecat-ai==1.19.0
	mv $@.part $@

# llama.cpp's server: a thinker for the tests, and the peer's in `bench voice`.
build/llama:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge 'llama.cpp=*=cpu*'

# The first release, laid out as installed: the baseline of `bench serve`.
build/released:
	mkdir -p $@.part && git archive 6336599 runtime kernels model_defs profiling scheduler | tar -x -C $@.part
	cd $@.part && mv kernels model_defs profiling scheduler runtime && mv runtime antiphon
	mv $@.part $@

# GB200 hosts are ARM. Every dependency must have a wheel there; those of vLLM need glibc 2.34.
resolve-arm: build/uv
	build/uv/bin/uv pip compile pyproject.toml --quiet --native-tls --extra cuda --extra ray --extra webrtc --only-binary :all: \
		--python-version 3.12 --python-platform aarch64-manylinux_2_34 > build/aarch64.txt

# The versions for development and CI. It keeps those already there; `make lock FLAGS=--upgrade` takes the newest.
# Torch's CPU build pins no Triton, so its CUDA build's pin is overridden.
lock: build/uv
	echo "triton>=3.9; sys_platform == 'linux'" > build/overrides.txt
	build/uv/bin/uv pip compile pyproject.toml --override build/overrides.txt \
		--quiet --native-tls --extra test --extra ray --universal \
		--python-version 3.11 --no-header --no-annotate --output-file requirements.lock $(FLAGS)

build/uv: | .venv/.pip
	$(PIP) --target $@ uv

gpu-bundle: build/vllm build/voice

build/voice: profiling/gpu_check/voice_bundle.py | .venv/.run
	$(BIN)/python -m antiphon.profiling.gpu_check.voice_bundle $@
	touch $@

build/vllm: pyproject.toml profiling/gpu_check/vllm_bundle.py | .venv/.pip
	$(BIN)/python profiling/gpu_check/vllm_bundle.py $@
	touch $@

# Installs nothing, so that it runs from a plain copy of the tree on a machine with no network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) profiling/gpu_check/main.py $(if $(ONLY),--only $(ONLY))

# On Linux, torch from PyPI brings gigabytes of CUDA libraries, so without a card its CPU build goes in first.
.venv/.pip:
	$(PYTHON) -m venv .venv
ifeq ($(CARD)$(shell uname -s),Linux)
	$(PIP) $(CPU_TORCH) 2>/dev/null || $(PIP) $(CPU_TORCH) --extra-index-url https://download.pytorch.org/whl/cpu
endif
	touch $@

.venv/.run: pyproject.toml requirements.lock | .venv/.pip
	$(PIP) $(LOCKED) --editable ".$(if $(CARD),[cuda])"
	touch $@

.venv/.test: pyproject.toml requirements.lock | .venv/.pip
	$(PIP) $(LOCKED) --editable ".[test$(if $(CARD),$(comma)cuda)]"
	touch $@ .venv/.run
