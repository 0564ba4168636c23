"""Runs every operator, forward and backward, and checks it: on an emulated CPU, or under compute-sanitizer."""

import argparse
import contextlib

import emulator
import torch
from records import FLOAT_DTYPES, all_records, map_tensors

import mylib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--instruction-set", help="the one that mylib must choose")
parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "emulator"])
parser.add_argument("--operator", action="append", choices=all_records(), help="by default, all")
parser.add_argument("--samples", type=int, default=12, help="for each operator")
options = parser.parse_args()

if options.instruction_set not in (None, mylib.instruction_set()):
    raise SystemExit(f"mylib chose {mylib.instruction_set()}, and should have chosen {options.instruction_set}")


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def expected(record, arguments):
    """A GPU machine may lack the libraries that a reference uses, so there the CPU kernels take its place."""
    if options.device == "cpu":
        return record.expected(arguments)
    return record.with_gradients(record.function, map_tensors(torch.Tensor.cpu, arguments))


set_deterministic = torch._C._set_deterministic_algorithms  # the public call spends seconds importing Inductor
torch.set_num_threads(2)
# The tolerances assume float32 sums.
torch.backends.cudnn.allow_tf32 = False
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
device = "cuda" if options.device == "cuda" else "cpu"
kernels = emulator.cuda_kernels if options.device == "emulator" else contextlib.nullcontext
records = [all_records()[name] for name in options.operator or all_records()]
for record in records:
    for seed in range(options.samples):
        arguments = record.arguments(seed, FLOAT_DTYPES[seed % len(FLOAT_DTYPES)], device)
        if seed % 3 == 1:
            arguments = map_tensors(channels_last, arguments)
        if options.device != "cpu":
            set_deterministic(seed >= options.samples // 2)
        with kernels():
            actual = record.with_gradients(record.function, arguments)
        record.assert_matches(actual, expected(record, arguments), arguments, f"seed {seed}")
    # Too large for the reference, but it reaches other paths of the kernels.
    large = record.arguments(device=device, size="large")
    with kernels():
        record.with_gradients(record.function, large)
        if options.device != "cpu":  # that call was deterministic, and the atomic backward has its own kernels
            set_deterministic(False)
            record.with_gradients(record.function, large)
where = mylib.instruction_set() if options.device == "cpu" else options.device
print(f"{where}: {len(records)} operators are right on {options.samples} samples each")
