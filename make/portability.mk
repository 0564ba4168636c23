# Other CPUs and compilers, from an x86-64 machine. These need Debian's qemu-user, g++-aarch64-linux-gnu and clang.
.PHONY: test-portability test-no-avx test-avx2 test-avx512 test-neon test-aarch64 test-clang
SMOKE = -E PYTHONPATH=$(CURDIR):$(CURDIR)/test -U ATEN_CPU_CAPABILITY $(PYTHON) test/portability/smoke.py --instruction-set

test-portability: test-no-avx test-avx2 test-neon

test-no-avx: build
	qemu-x86_64 -cpu Nehalem $(SMOKE) baseline

# Without the features that qemu does not emulate, and would warn of at each new thread.
test-avx2: build
	qemu-x86_64 -cpu Haswell-noTSX,-pcid,-x2apic,-tsc-deadline,-invpcid $(SMOKE) AVX2

# Needs only AVX2 and GCC. SANITIZE=1 compiles the emulated kernels with ASan and UBSan.
EMULATED = PYTHONPATH=$(CURDIR):$(CURDIR)/test $(PYTHON) test/portability/avx512.py $(if $(SANITIZE),--sanitize)
test-avx512: build
	$(EMULATED) test/portability/smoke.py --instruction-set AVX512
	$(EMULATED) -m pytest -q --capture=sys -m "not inductor$(if $(SANITIZE), and not subprocess)" \
	  test/ops test/contract/test_values.py test/contract/test_repeatability.py $(ARGS)
	$(EMULATED) -m fuzz --calls 5000

test-neon: env
	$(PYTHON) test/portability/neon.py

test-aarch64: env
	$(PYTHON) test/portability/aarch64.py test/portability/smoke.py --instruction-set NEON $(ARGS)

test-clang: build
	$(PYTHON) test/portability/with_clang.py -m pytest -q -n auto --maxprocesses 4 --dist loadfile $(ARGS)
