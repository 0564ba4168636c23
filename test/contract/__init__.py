"""What every operator must do, checked for each record in test/records/."""

import pytest
from records import FLOAT_DTYPES, all_records


def for_records(condition=lambda record: True):
    """Runs a test once for each record that meets `condition`."""
    chosen = {name: record for name, record in all_records().items() if condition(record)}
    return pytest.mark.parametrize("record", chosen.values(), ids=list(chosen))


def selected_records(session, fixture: str):
    """The records of the tests in this run that use `fixture`, for work that they share."""
    records = [item.callspec.params["record"] for item in session.items if fixture in item.fixturenames]
    return list({record.name: record for record in records}.values())


for_float_dtypes = pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
