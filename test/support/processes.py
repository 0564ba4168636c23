"""What the process tests run in processes of their own."""

import ctypes
import gc
import os
from datetime import timedelta

import torch
from records import Record, all_records, assert_identical, tensors_in
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from mylib import ops
from support.calls import requiring_grad


class _HeapStatistics(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = [(f"field{n}", ctypes.c_size_t) for n in range(10)]


def allocated_bytes() -> int:
    """What malloc has handed out and not got back. Unlike the resident size, it shows a leak of a few bytes a call."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _HeapStatistics
    gc.collect()
    statistics = mallinfo2()
    mapped, in_arenas = statistics.field4, statistics.field7
    return mapped + in_arenas


def training_step(record: Record, **options):
    arguments = requiring_grad(record.arguments(**options), record.differentiable)
    function, leaves = record.function, tensors_in(arguments, record.differentiable)

    def step():
        results = [result for result in tree_leaves(function(**arguments)) if result.requires_grad]
        if results:
            torch.autograd.grad(results, leaves, [result.detach() for result in results])

    return step


def growth_over_calls(calls: int) -> dict[str, int]:
    """For each operator, the bytes that `calls` forward and backward passes leave behind."""
    gc.freeze()
    growth = {}
    for name, record in all_records().items():
        step = training_step(record, size="tiny")
        for _ in range(100):
            step()
        before = allocated_bytes()
        for _ in range(calls):
            step()
        growth[name] = allocated_bytes() - before
    return growth


def check_forked_workers() -> int:
    """The parent starts its threads first, as a training script does; a fork inherits their locks, but not them."""
    torch.set_num_threads(2)
    records = list(all_records().values())
    samples = [record.arguments(size="large") for record in records]

    def results_of(index):
        return records[index].with_gradients(records[index].function, samples[index])

    expected = [results_of(index) for index in range(len(records))]
    loader = DataLoader(range(len(records)), None, collate_fn=results_of, num_workers=2, multiprocessing_context="fork")
    for record, actual, wanted in zip(records, loader, expected, strict=True):
        assert_identical(actual, wanted, record.name)
    return len(records)


class Head(torch.nn.Module):
    """Every parameter reaches the loss only through an operator that may get no boxes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.offsets = torch.nn.Conv2d(3, 18, 3, padding=1)
        self.features = ops.DeformConv2d(3, 8, 3, padding=1)
        self.branches = torch.nn.ModuleList(torch.nn.Conv2d(8, 8, 1) for _ in range(6))

    def forward(self, image, boxes):
        features = self.features(image, self.offsets(image))
        maps = [branch(features) for branch in self.branches]
        boxes = [boxes[ops.nms(boxes, boxes[:, 0], 0.5)]]
        pools = (ops.roi_align, ops.roi_pool, ops.ps_roi_align, ops.ps_roi_pool)
        pooled = [pool(single, boxes, 2) for pool, single in zip(pools, maps, strict=False)]
        pooled.append(ops.roi_align_rotated(maps[4], [torch.nn.functional.pad(boxes[0], (0, 1), value=30)], 2))
        pooled.append(maps[5] if len(boxes[0]) else ops.new_empty_tensor(maps[5], [0, 8, 2, 2]))
        return sum(ops.reduce_max(each, (2, 3)).square().sum() for each in pooled)


def head_inputs(rank: int):
    """Rank 1 has no boxes."""
    boxes = torch.tensor([[1.0, 2, 9, 8], [1, 2, 9, 9], [5, 0, 11, 6]])
    return torch.randn(1, 3, 12, 12, generator=torch.Generator().manual_seed(rank)), boxes[: 0 if rank else 3]


def distributed_gradients(rank: int, rendezvous: str) -> list[list[float]]:
    """The gradients of the second of two steps; the second is the one that fails if a parameter was left out."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", timedelta(minutes=5), world_size=2, rank=rank)
    model = torch.nn.parallel.DistributedDataParallel(Head())
    for _ in range(2):
        model.zero_grad()
        model(*head_inputs(rank)).backward()
    torch.distributed.barrier()
    return [parameter.grad.flatten().tolist() for parameter in model.parameters()]
