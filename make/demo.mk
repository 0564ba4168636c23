.PHONY: demo

# For your own photo: make demo ARGS="photo.jpg --box 40 60 120 140"
demo: demo-env
	$(PYTHON) -m buildtools
	$(PYTHON) examples/find_similar.py $(ARGS)
