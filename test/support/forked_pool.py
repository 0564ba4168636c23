"""Usage: python forked_pool.py before|after, for when mylib is imported: before the fork or after it.

Unlike a DataLoader's workers, those of a pool keep their parent's number of threads.
"""

import multiprocessing
import sys

import torch
import torchvision

PATIENCE_SECONDS = 200


def accelerate():
    import mylib

    mylib.accelerate()


def results(copy_a_large_map):
    """The copy is one of torch's threaded kernels, called inside mylib's."""
    generator = torch.Generator().manual_seed(0)
    corners, scores = torch.rand(3000, 2, generator=generator) * 30, torch.rand(3000, generator=generator)
    boxes, features = torch.cat([corners, corners + 9], 1), torch.rand(1, 64, 40, 80, generator=generator)
    kept = torchvision.ops.batched_nms(boxes, scores, torch.arange(3000) % 10, 0.5)
    pooled = torchvision.ops.roi_align(features[..., ::2] if copy_a_large_map else features, [boxes[:20]], 7)
    return kept.tolist(), pooled.tolist(), torch.get_num_threads()


def main():
    early = sys.argv[1] == "before"
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()
    if early:
        accelerate()
    with multiprocessing.get_context("fork").Pool(1, None if early else accelerate) as pool:
        in_the_child = pool.apply_async(results, [early]).get(PATIENCE_SECONDS)
    accelerate()
    assert in_the_child == results(early)


if __name__ == "__main__":
    main()
