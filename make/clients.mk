.PHONY: test-older-clients test-older-ultralytics released-code
OLDER_CLIENTS = build/older-clients
# The oldest that is covered, the first with YOLO26, and one between that and the newest.
OLDER_ULTRALYTICS = $(addprefix build/ultralytics-,8.3.200 8.4.0 8.4.90)
UNCOVERED_ULTRALYTICS = build/ultralytics-8.3.190
# An older release hides the one in the environment, and lacks its plugins for pytest.
PYTEST_WITH = PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(CURDIR):$(CURDIR)/$(1) $(PYTHON) -m pytest -q

$(OLDER_CLIENTS): requirements/older-clients.txt | $(PYTHON)
	rm -rf $@
	$(PIP) install --no-deps --target $@ -r $<

build/ultralytics-%: | $(PYTHON)
	$(PIP) install --no-deps --no-compile --target $@ ultralytics==$*

test-older-ultralytics: build $(UNCOVERED_ULTRALYTICS) $(OLDER_ULTRALYTICS)
	for release in $(filter build/%,$^); do \
	  $(call PYTEST_WITH,$$release) test/compat/test_ultralytics_releases.py $(ARGS) || exit; \
	done

test-older-clients: test-older-ultralytics $(OLDER_CLIENTS)
	$(call PYTEST_WITH,$(OLDER_CLIENTS)) test/compat/test_probes.py test/compat/test_transformers.py \
	  test/compat/test_detr_losses.py -k 'not ultralytics' $(ARGS)

released-code: build $(OLDER_CLIENTS) $(OLDER_ULTRALYTICS)
	PYTHONPATH=$(CURDIR):$(CURDIR)/test $(PYTHON) -m support.released_code $(OLDER_CLIENTS) $(OLDER_ULTRALYTICS)
