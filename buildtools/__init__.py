"""Compiles csrc/ into libmylib with ninja. `python -m buildtools` and setup.py both come here."""
