import stand_in

# These tests need the library that `make test-cuda-host` builds and selects.
collect_ignore_glob = [] if stand_in.is_loaded() else ["test_*.py"]
