"""Every patch of every client fits the installed release of its library."""

import importlib

import pytest
import torch
from support.probes import import_patched_modules, run_probes
from support.released_code import assert_the_table_has

import mylib
from mylib.compat import clients

# Functions that a pattern finds, and that mylib knowingly leaves alone.
LEFT_ALONE = ("SegGpt",)
IN_THIS_PROCESS = [name for name in clients.LIBRARIES if name != "mmdet"]  # test_mmdet.py runs its probes


@pytest.mark.parametrize("library", [name for name in IN_THIS_PROCESS if importlib.util.find_spec(name)])
def test_every_probe_passes_and_leaves_the_random_state_alone(library):
    import_patched_modules(library)
    state = torch.get_rng_state()
    with mylib.accelerate(export=True) as handle:
        passed, failed = run_probes(handle, library)
        assert_the_table_has(library)
    assert passed
    failed = {label: why for label, why in failed.items() if why != "this torchvision lacks it"}
    unexpected = [f"{label}: {why}" for label, why in failed.items() if not any(name in label for name in LEFT_ALONE)]
    assert not unexpected, "\n".join(unexpected)
    assert torch.equal(torch.get_rng_state(), state)
