# Other CPUs, from an x86-64 machine. These need Debian's qemu-user and g++-aarch64-linux-gnu.
.PHONY: test-portability test-no-avx test-avx2 test-neon
SMOKE = -E PYTHONPATH=$(CURDIR):$(CURDIR)/test -U ATEN_CPU_CAPABILITY $(PYTHON) test/portability/smoke.py --instruction-set

test-portability: test-no-avx test-avx2 test-neon

test-no-avx: build
	qemu-x86_64 -cpu Nehalem $(SMOKE) baseline

# Without the features that qemu does not emulate, and would warn of at each new thread.
test-avx2: build
	qemu-x86_64 -cpu Haswell-noTSX,-pcid,-x2apic,-tsc-deadline,-invpcid $(SMOKE) AVX2

test-neon: env
	$(PYTHON) test/portability/neon.py
