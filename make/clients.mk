.PHONY: test-older-clients
OLDER_CLIENTS = build/older-clients

$(OLDER_CLIENTS): requirements/older-clients.txt | $(PYTHON)
	rm -rf $@
	$(PIP) install --no-deps --target $@ -r $<

# The older releases hide those in the environment, and lack their plugins for pytest.
test-older-clients: build $(OLDER_CLIENTS)
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(CURDIR):$(CURDIR)/$(OLDER_CLIENTS) $(PYTHON) -m pytest -q \
	  test/compat/test_probes.py test/compat/test_transformers.py test/compat/test_older_ultralytics.py \
	  -k 'not (probe_passes and ultralytics)' $(ARGS)
