"""A small library for the tests of the switch, installed as pip would, with a client that the tests fill."""

import base64
import contextlib
import hashlib
import importlib
import sys

import pytest
import torch

from mylib.compat import _log, clients
from mylib.compat.patching._patches import PATCHES

CORE = '''
import functools

import torch
from torch.nn.functional import relu

import toy.parts
from toy.parts import Doubler, double

FACTOR = 2

def scale(x, by=2.0):
    return x * by

def helper(x, by=2):
    """Its docstring."""
    return by * x

def through_helper(x):
    return helper(x)

def through_an_import(x):
    return double(x)

def through_a_module(x):
    return toy.parts.double(x)

def through_a_local_import(x):
    from toy import parts

    return parts.double(x)

def through_a_late_import(x):
    from toy.late import double

    return double(x)

def through_a_class(x):
    return Tools.static(x)

def through_a_constant(x):
    return FACTOR * x

def through_torch(x):
    return torch.nn.functional.softplus(x, threshold=-100) + relu(x) - relu(-x)

def through_a_table(x):
    return vars(toy.parts)["double"](x)

def apply(x, function):
    return function(x)

def scale_(x):
    return x.mul_(2)

class Tools:
    @staticmethod
    def static(x):
        return 2 * x

    @classmethod
    def of_class(cls, x):
        return 2 * x

    @torch.no_grad()
    def decorated(self, x):
        return 2 * x

class Base:
    def finish(self, x):
        return x

class Loss(Base):
    def __init__(self):
        self.doubler, self.after = Doubler(), [torch.nn.Identity()]

    def compute(self, x):
        return self.finish(self.step(x))

    def step(self, x):
        return self.doubler(x)

    def finish(self, x):
        for layer in self.after:
            x = layer(x)
        return super().finish(x)

class Variant(Loss):
    pass
'''
PARTS = """
import torch

def double(x):
    return add(x, x)

def add(x, y):
    return x + y

class Doubler(torch.nn.Module):
    def forward(self, x):
        return double(x)
"""
FILES = {
    "toy/__init__.py": "",
    "toy/core.py": CORE,
    "toy/parts.py": PARTS,
    "toy/late.py": PARTS,
    "toy/user.py": "from toy.core import scale",
}


@contextlib.contextmanager
def installed_in(folder):
    checksums = {name: base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()) for name, text in FILES.items()}
    record = "".join(f"{name},sha256={checksum.decode().rstrip('=')},0\n" for name, checksum in checksums.items())
    others = {"toy-2.0.dist-info/RECORD": record, "toy-2.0.dist-info/METADATA": "Name: toy\nVersion: 2.0\n"}
    for name, text in (FILES | others | {"client/toy.py": 'OLDEST_RELEASE = "1.10"'}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode())
    clients.LIBRARIES.append("toy")
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            patch.setattr(sys, "dont_write_bytecode", True)  # a test may edit a file within the second
            patch.setattr(clients, "__path__", [*clients.__path__, str(folder / "client")])
            patch.setattr(_log, "_warned", {message for message in _log._warned if "toy" not in message})
            yield folder
    finally:
        clients.LIBRARIES.remove("toy")
        PATCHES[:] = [patch for patch in PATCHES if not patch.modules.startswith("toy")]
        forget()
        sys.modules.pop("mylib.compat.clients.toy", None)


def forget():
    for name in ("toy", "toy.core", "toy.parts", "toy.late", "toy.user"):
        sys.modules.pop(name, None)


def core():
    return importlib.import_module("toy.core")


def probe(sample, owner):
    instance = owner() if isinstance(owner, type) else None
    yield {"x": sample.randn(3).requires_grad_(), "self": instance, "cls": owner, "function": torch.sin}


def switch(path, replacement, **options):
    clients.replaces("toy.core", path, probe, name=path, **options)(replacement)


def switch_scale():
    def scale(original, x, by, newer=None):
        clients.require(isinstance(x, torch.Tensor), "for an array")
        clients.require(by > 0, "for a factor under 0")
        return torch.mul(x, by)

    switch("scale", scale)
