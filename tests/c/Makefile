# The C core's own tests. `make` runs them all; `make kills ONLY=spill` runs a part.
# Debian: apt install gcc clang libclang-rt-dev gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user

ROOT := ../..
OUT := $(ROOT)/build/c
GCC ?= gcc
CLANG ?= clang
CROSS ?= aarch64-linux-gnu-
QEMU ?= qemu-aarch64
WORKLOAD_SECONDS ?= 3
FUZZ_RUNS ?= 1000000
QUEUE_FUZZ_RUNS ?= 5000

SUITES := kills recovery faults kernels asan tsan fuzz fuzz-queues aarch64
CORE := $(wildcard $(ROOT)/csrc/*.c)
HEADERS := $(wildcard $(ROOT)/csrc/*.h $(ROOT)/pyobjstore/include/*.h *.h) Makefile
SWEEP := sweep.c trial.c operations.c support.c
FLAGS := -std=c11 -O2 -g -Wall -Wextra -Werror -pthread -D_GNU_SOURCE -U_FORTIFY_SOURCE \
	-I$(ROOT)/csrc -I$(ROOT)/pyobjstore/include
ASAN := -fsanitize=address,undefined -fno-sanitize-recover=all
# A call before each write, and none for reads. steps.c takes those calls.
WATCH_WRITES := -fsanitize=kernel-address --param asan-instrumentation-with-call-threshold=0 \
	--param asan-instrument-reads=0 --param asan-stack=0 --param asan-globals=0
# Older sanitizers cannot start under a recent kernel's address randomization.
FIXED_ADDRESSES := $(shell setarch -R true 2>/dev/null && echo setarch -R)
# The emulator's cost grows with the size of the store's sparse file, which follows this limit.
EMULATED := prlimit --fsize=600000000 $(QEMU)

.PHONY: all $(SUITES)
.SILENT:

all:
	rm -f $(OUT)/*.log
	-$(MAKE) --no-print-directory --keep-going --output-sync -j$$(nproc) $(SUITES)
	for suite in $(SUITES); do cat $(OUT)/$$suite.log 2>/dev/null || echo "FAIL $$suite was not built"; done | \
		awk '/^ok / { passed++ } /^FAIL / { failed++; print } \
			END { printf "%d passed, %d failed\n", passed, failed; exit failed > 0 }'

# Runs a suite into its log. One that ends badly without saying so, or runs no test, fails too.
define logged
	log=$(OUT)/$@.log; ($(1)) >$$log 2>&1 && grep -q '^ok ' $$log || grep -q '^FAIL ' $$log || echo "FAIL $@" >>$$log; \
	sed 's/^/[$@] /' $$log; ! grep -q '^FAIL ' $$log
endef

kills recovery faults kernels: $(OUT)/sweep
	$(call logged,$< $@)

asan tsan: %: $(OUT)/workload-%
	$(call logged,TSAN_OPTIONS=halt_on_error=1 $(FIXED_ADDRESSES) $< $(WORKLOAD_SECONDS))

fuzz: $(OUT)/fuzz
	$(call logged,$(FIXED_ADDRESSES) $< -seed=1 -runs=$(FUZZ_RUNS) -max_len=1200 -use_value_profile=1 -timeout=20 \
		-artifact_prefix=$(OUT)/ 2>$<.txt && echo "ok   parsers of headers and frames ($(FUZZ_RUNS) inputs)" || \
		tail -n 60 $<.txt)

fuzz-queues: $(OUT)/fuzz
	$(call logged,FUZZ_QUEUES=1 $(FIXED_ADDRESSES) $< -seed=1 -runs=$(QUEUE_FUZZ_RUNS) -max_len=200 -len_control=0 -timeout=20 \
		-artifact_prefix=$(OUT)/ 2>$(OUT)/$@.txt && echo "ok   calls on queues ($(QUEUE_FUZZ_RUNS) sequences)" || \
		tail -n 60 $(OUT)/$@.txt)

aarch64: $(OUT)/workload-aarch64 $(OUT)/sweep-aarch64
	$(call logged,$(EMULATED) $< 1 && $(EMULATED) $(OUT)/sweep-aarch64 kills 17)

$(OUT)/sweep: COMPILE := $(GCC) $(FLAGS)
$(OUT)/sweep-aarch64: COMPILE := $(CROSS)gcc $(FLAGS)
$(OUT)/sweep-aarch64: LINK := -static

# The core is first linked by itself, so that only its own calls are wrapped.
$(OUT)/sweep $(OUT)/sweep-aarch64: $(SWEEP) steps.c $(CORE) $(HEADERS) | $(OUT)
	$(COMPILE) $(WATCH_WRITES) -r -nostdlib $(CORE) -o $@-core.o \
		$$(grep -o '__wrap_[a-z_]\+' steps.c | sort -u | sed 's/__wrap_/-Wl,--wrap=/')
	$(COMPILE) $(LINK) $(SWEEP) steps.c $@-core.o -o $@

$(OUT)/workload-asan: COMPILE := $(CLANG) $(FLAGS) $(ASAN)
$(OUT)/workload-tsan: COMPILE := $(CLANG) $(FLAGS) -fsanitize=thread
$(OUT)/workload-aarch64: COMPILE := $(CROSS)gcc $(FLAGS) -static

$(OUT)/workload-%: workload.c support.c $(CORE) $(HEADERS) | $(OUT)
	$(COMPILE) $(filter %.c,$^) -o $@

$(OUT)/fuzz: fuzz.c fuzz_queues.c support.c $(CORE) $(HEADERS) | $(OUT)
	$(CLANG) $(FLAGS) $(ASAN) -fsanitize=fuzzer $(filter %.c,$^) -o $@

$(OUT):
	mkdir -p $@
