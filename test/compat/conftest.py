import pytest

import mylib


@pytest.fixture(autouse=True)
def switched_off_afterwards():
    yield
    mylib.compat.undo_all()
