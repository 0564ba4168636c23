import emulator

# These tests need the library that `make test-cuda-host` builds and selects.
collect_ignore_glob = [] if emulator.is_loaded() else ["test_*.py"]
