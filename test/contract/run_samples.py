"""Usage: python -m contract.run_samples INSTRUCTION_SET SAMPLES RESULTS"""

import sys

import torch
from records import all_records

import mylib

if __name__ == "__main__":
    instruction_set, source, destination = sys.argv[1:]
    assert mylib.instruction_set() == instruction_set
    results = {}
    for name, samples in torch.load(source).items():
        record = all_records()[name]
        results[name] = [record.with_gradients(record.function, arguments) for arguments in samples]
    torch.save(results, destination)
