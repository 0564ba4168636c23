"""What every replacement of every client owes its original. Each is tried on its probes, and on changed copies."""

import importlib.util

import pytest
import torch
from support import replacements
from support.probes import import_patched_modules

import mylib
from mylib.compat import clients
from mylib.compat._pair import Pair

IN_THIS_PROCESS = [name for name in clients.LIBRARIES if name != "mmdet" and importlib.util.find_spec(name)]


@pytest.mark.parametrize("library", IN_THIS_PROCESS)
def test_reads_dtypes_strides_shapes_and_options(library):
    import_patched_modules(library)
    with mylib.accelerate() as handle:
        pairs = replacements.pairs_of(handle, library)
        faults = replacements.faults_of(pairs)
    assert pairs and not faults, "\n".join(faults)


def scaled(arguments):
    return arguments["x"] @ torch.eye(3) * arguments["scale"] if arguments["x"].dim() == 2 else {}["no such case"]


def elementwise(arguments):
    return arguments["x"] * arguments["scale"]


def only_float32(arguments):
    clients.require(arguments["x"].dtype == torch.float32, "for 16 bits")
    return elementwise(arguments)


PLANTED = {
    "2 reads for 0": (lambda a: elementwise(a) + 0 * a["x"].sum().item() * len(a["x"].tolist()), elementwise),
    "strides": (lambda a: elementwise(a).contiguous(), elementwise),
    "[torch.float32] for [torch.bfloat16]": (lambda a: elementwise(a).float(), elementwise),
    "for 16 bits": (only_float32, elementwise),
    "no such case": (elementwise, scaled),
    "the gradient of scale": (lambda a: a["x"] * float(a["scale"]), elementwise),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_found(fault):
    pair = Pair("planted", "planted", *PLANTED[fault], lambda sample: [{"x": sample.rand(2, 3), "scale": 2.0}])
    assert any(fault in line for line in replacements.faults_of([pair]))
