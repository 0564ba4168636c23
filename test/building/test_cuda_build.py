"""When CUDA is compiled, for which GPUs, and what a build without it says."""

import sys
from pathlib import Path

import pytest
import torch
from records import all_records

from buildtools import architectures, backend, toolkit
from buildtools.torch_install import TorchInstall
from mylib import _library

CUDA_TORCH = TorchInstall(Path(), "2.11.0+cu130", "13.0")


def write_nvcc(home, major):
    nvcc = home / "bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    plan = f'"-I/kit/include" "-L/kit/lib64" -D__CUDACC_VER_MAJOR__={major} -D__CUDACC_VER_MINOR__=1'
    nvcc.write_text(f"#!/bin/sh\necho '{plan}' >&2\necho sm_75 sm_80 sm_86 sm_90 sm_100 sm_103 sm_120\n")
    nvcc.chmod(0o755)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets up the GPUs, the nvcc and the variables that a build finds. Gives the list of what it downloads."""
    downloads = []

    def download(folder, requirement):
        downloads.append(requirement)
        write_nvcc(tmp_path / "wheels/nvidia/cu13", 13)
        return tmp_path / "wheels"

    def set_up(gpus=(), nvcc_major=13, **variables):
        monkeypatch.setattr(architectures, "visible_gpus", lambda: list(gpus))
        monkeypatch.setattr(toolkit, "USUAL_HOME", str(tmp_path))
        monkeypatch.setattr(toolkit, "install_into", download)
        monkeypatch.setattr(sys, "path", [place for place in sys.path if not Path(place, "nvidia/cu13/bin").exists()])
        for name in ("FORCE_CUDA", "TORCH_CUDA_ARCH_LIST", "CUDA_PATH"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {"CUDA_HOME": str(tmp_path), "PATH": str(tmp_path), **variables}.items():
            monkeypatch.setenv(name, value)
        if nvcc_major:
            write_nvcc(tmp_path, nvcc_major)
        return downloads

    return set_up


def codes(flags):
    return [flag.rpartition("=")[2] for flag in flags]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ({}, None),
        ({"gpus": ["9.0"], "FORCE_CUDA": "0"}, None),
        ({"gpus": ["9.0", "8.6", "9.0"]}, ["sm_86", "compute_90", "sm_90"]),
        ({"gpus": ["8.6"], "TORCH_CUDA_ARCH_LIST": "native"}, ["compute_86", "sm_86"]),
        ({"gpus": ["6.1", "8.0", "7.0"]}, ["compute_80", "sm_80"]),
        ({"gpus": ["7.0"]}, None),
        ({"gpus": ["10.7", "9.0"]}, ["compute_103", "sm_103", "sm_90"]),
        ({"gpus": ["13.0", "14.0"]}, ["compute_120"]),
        ({"FORCE_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "Pascal Volta,Ampere+Tegra+PTX"}, ["compute_86", "sm_86"]),
        ({"gpus": ["9.0"], "TORCH_CUDA_ARCH_LIST": "8.0 9.0a"}, ["sm_80", "sm_90a"]),
        ({"FORCE_CUDA": "1"}, ["sm_75", "sm_80", "compute_90", "sm_90"]),
        ({"FORCE_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "Hopper;12.0"}, ["sm_120", "compute_90", "sm_90"]),
    ],
)
def test_chooses_architectures(machine, setting, expected):
    machine(**setting)
    chosen = toolkit.choose_toolkit(CUDA_TORCH)
    assert (chosen and codes(chosen.architectures)) == expected


@pytest.mark.parametrize(("nvcc_major", "needs_wheels"), [(None, True), (12, True), (13, False)])
def test_takes_nvcc_from_wheels_if_the_machine_has_none_that_suits(machine, monkeypatch, nvcc_major, needs_wheels):
    downloads = machine(gpus=["9.0"], nvcc_major=nvcc_major, CUDA_HOME="")
    monkeypatch.setattr(backend, "find_torch", lambda: CUDA_TORCH)
    wheels = ["cuda-toolkit[nvcc,cccl,cudart]==13.0.*"] * needs_wheels
    assert backend.get_requires_for_build_wheel() == ["ninja", *wheels]
    chosen = toolkit.choose_toolkit(CUDA_TORCH)
    assert downloads == wheels and ("wheels/nvidia" in chosen.nvcc) == needs_wheels
    assert {"-L/kit/lib", "-l:libcudart.so.13"} <= set(chosen.link_flags("site-packages"))


@pytest.mark.parametrize(
    ("torch_install", "nvcc_major", "reason"),
    [
        (TorchInstall(Path(), "2.11.0+cpu", None), 13, "built without CUDA"),
        (CUDA_TORCH, None, "nvcc is not in"),
        (CUDA_TORCH, 12, "is CUDA 12.1, but torch was built with CUDA 13.0"),
    ],
)
def test_says_why_cuda_is_left_out(machine, monkeypatch, capsys, torch_install, nvcc_major, reason):
    machine(gpus=["9.0"], nvcc_major=nvcc_major)
    assert toolkit.choose_toolkit(torch_install) is None
    assert reason in capsys.readouterr().err
    monkeypatch.setenv("FORCE_CUDA", "1")
    with pytest.raises(SystemExit, match=reason):
        toolkit.choose_toolkit(torch_install)


@pytest.mark.parametrize(
    ("listing", "expected"),
    [
        ("10.3", ["sm_100"]),
        ("10.1", ["sm_101"]),
        ("11.0", ["compute_100"]),
        ("8.8", ["sm_86"]),
        ("5.0;5.2;8.0", ["sm_80"]),
        ("Maxwell;Pascal;Volta", ["compute_70", "sm_70"]),
    ],
)
def test_cuda_12_gets_no_jetson_code_for_another_gpu_and_none_before_volta(listing, expected):
    known = {50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120}
    assert codes(architectures.architecture_flags(listing, known)) == expected


def test_refuses_an_unknown_architecture():
    with pytest.raises(SystemExit, match="TORCH_CUDA_ARCH_LIST holds 'sm_90'"):
        architectures.architecture_flags("8.0;sm_90", {80, 90})


@pytest.mark.skipif(
    not torch.version.cuda or bool(_library.build_info["cuda"]), reason="needs a CPU-only mylib on CUDA torch"
)
@pytest.mark.parametrize("name", all_records())
def test_a_cpu_only_build_runs_the_definition_or_says_how_to_rebuild(name):
    record = all_records()[name]
    if not record.operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU):
        pytest.skip("one kernel serves every device")
    arguments = record.arguments()

    def as_on_cuda():
        return record.operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), **arguments)

    if record.operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeExplicitAutograd):
        record.assert_matches(as_on_cuda(), record.operator(**arguments), arguments)
    else:
        with pytest.raises(NotImplementedError, match=f"mylib::{name} got a CUDA tensor.*FORCE_CUDA=1.*buildtools"):
            as_on_cuda()
