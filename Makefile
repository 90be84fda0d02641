PYTHON ?= python$(shell cat .python-version)
DATA ?= data
TOFU ?= $(DATA)/tofu
BIN := .venv/bin
READY := .venv/.ready
PEERS := .venv/.peers
OLD_PYTHON ?= python3.12
PYDVL ?= .pydvl/bin/python

.PHONY: test test-slow lint reference demo bench

$(READY): pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,llm]'
	touch $@

# Many tests start a process, each of which would compile the source again where Python may not cache it.
test test-slow: $(READY)
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile -m '$(if $(filter test,$@),not slow,slow)'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(READY)
	$(BIN)/python scripts/generate_reference.py

demo: $(READY)
	$(BIN)/untrain demo

# Each part is a target too, such as bench-recording. They time themselves, so they never run side by side.
.NOTPARALLEL:
BENCHES := exact methods audit record-errors knowledge amnesiac repeated queue tables blame poison tofu second-model npo memory recording ledger sampling \
	leakage chat-gate rare-leaks encoder-decoder llama-server breadth
RUN := $(BIN)/python -m

bench: $(addprefix bench-,$(BENCHES))

# sliceline's numba lags behind numpy.
$(PEERS): $(READY)
	grep -v '^numpy==' constraints.txt > .venv/peers.txt
	$(BIN)/pip install --quiet --constraint .venv/peers.txt --editable '.[bench]'
	touch $@

# pyDVL needs numpy 1, which has no build for a later Python.
$(PYDVL):
	$(OLD_PYTHON) -m venv .pydvl
	.pydvl/bin/pip install --quiet pydvl==0.10.0

bench-exact: $(READY)
	$(RUN) benchmarks.exact fashion-mlp adult-mlp fashion-cnn mnist-cnn --data $(DATA)
	$(RUN) benchmarks.exact minilm distilbert resnet18 resnet50 --data $(DATA) --seeds 0
	$(RUN) benchmarks.exact minilm distilbert resnet18 resnet50 --data $(DATA) --seeds 1 2 --sizes 5
	$(RUN) benchmarks.exact smollm2 distilgpt2 --data $(DATA) --seeds 0 --scored-sizes 5
	$(RUN) benchmarks.exact smollm2-lora --data $(DATA) --seeds 0 --sizes 5
	$(RUN) benchmarks.exact_errors --repeats 1 --first-seed 102
	$(RUN) benchmarks.unexplained_learning $(DATA) --seeds 3

bench-methods: $(READY)
	$(RUN) benchmarks.methods mlp
	$(RUN) benchmarks.methods cnn
	$(RUN) benchmarks.methods digits --mnist $(DATA)/mnist/mnist.npz --methods approximate

bench-audit: $(READY)
	$(RUN) benchmarks.audit_errors --repeats 1 --suite methods
	$(RUN) benchmarks.audit_errors --suite records --seed 7

bench-record-errors: $(READY)
	$(RUN) benchmarks.record_errors $(TOFU)

bench-knowledge: $(READY)
	$(RUN) benchmarks.knowledge

bench-amnesiac: $(READY)
	$(RUN) benchmarks.amnesiac $(DATA)/mnist/mnist.npz -o runs/amnesiac-$$(date +%s)

# These two need a GPU, so `bench` leaves them out.
bench-salun: $(READY)
	$(RUN) benchmarks.salun $(DATA)/cifar-10-batches-bin -o runs/salun

bench-amnesiac-cifar: $(READY)
	$(RUN) benchmarks.amnesiac $(DATA)/cifar-100-binary --network resnet18 -o runs/amnesiac-cifar

bench-repeated bench-recording bench-ledger bench-breadth: $(READY)
	$(RUN) benchmarks.$(@:bench-%=%)

bench-queue: $(READY)
	$(RUN) benchmarks.queue_batch $(DATA)

bench-tables: $(PEERS)
	$(RUN) benchmarks.tables $(DATA)

bench-blame: $(PEERS) $(PYDVL)
	$(RUN) benchmarks.blame $(DATA) --pydvl $(PYDVL)

bench-poison: $(READY)
	$(RUN) examples.poison

bench-tofu: $(READY)
	$(RUN) benchmarks.tofu $(TOFU) --rows original retrained-0 retrained-1 approximate

bench-second-model: $(READY)
	$(RUN) benchmarks.tofu $(TOFU) --model distilbert/distilgpt2 --skip 2 --rate 3e-4

bench-npo: $(READY)
	$(RUN) benchmarks.npo_step $(TOFU)

bench-memory: $(READY)
	$(RUN) benchmarks.memory
	$(RUN) benchmarks.memory --lora 16
	$(BIN)/accelerate launch --use_fsdp --num_processes 2 -m benchmarks.memory

bench-gpu: $(READY)
	$(RUN) benchmarks.gpu $(DATA)

bench-sampling: $(READY)
	$(RUN) benchmarks.sampling $(TOFU)

bench-rare-leaks: $(READY)
	$(RUN) benchmarks.rare_leaks

bench-encoder-decoder: $(READY)
	$(RUN) benchmarks.encoder_decoder sampling

bench-chat-gate: $(READY)
	$(RUN) benchmarks.chat_gate runs/chat-gate-$$(date +%s) known unknown-first-line

bench-leakage: $(READY)
	$(RUN) benchmarks.leakage $(DATA)
	$(RUN) benchmarks.paraphrases $(DATA)

.llama/bin/llama-server:
	micromamba create --yes --quiet --prefix $(CURDIR)/.llama --channel conda-forge 'llama.cpp=*=cpu*'

.ollama/bin/ollama:
	micromamba create --yes --quiet --prefix $(CURDIR)/.ollama --channel conda-forge 'ollama=*=cpu*'

bench-llama-server: $(READY) .llama/bin/llama-server .ollama/bin/ollama
	$(RUN) benchmarks.llama_server --llama-server .llama/bin/llama-server --ollama .ollama/bin/ollama
