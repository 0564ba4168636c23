"""What every operator must do, checked for each record in test/records/."""

import pytest
import torch
from records import FLOAT_DTYPES, all_records


def for_records(condition=lambda record: True):
    """Runs a test once for each record that meets `condition`."""
    chosen = {name: record for name, record in all_records().items() if condition(record)}
    return pytest.mark.parametrize("record", chosen.values(), ids=list(chosen))


def for_records_and_dtypes(condition=lambda record: True):
    """Also for each floating dtype, if the record has floating data."""
    cases = [
        pytest.param(record, dtype, id=f"{name}-{str(dtype).removeprefix('torch.')}")
        for name, record in all_records().items()
        for dtype in dtypes_of(record)
        if condition(record)
    ]
    return pytest.mark.parametrize(("record", "dtype"), cases)


def dtypes_of(record):
    return FLOAT_DTYPES if record.data else (torch.float32,)


def selected_records(session, fixture: str):
    """The records of the tests in this run that use `fixture`, for work that they share."""
    records = [item.callspec.params["record"] for item in session.items if fixture in item.fixturenames]
    return list({record.name: record for record in records}.values())
