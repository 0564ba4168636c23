"""What the RoI operators share in Python: their argument forms, their modules' base and their vmap rules."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mylib._torch import BroadcastingList2
from mylib.ops._batching import map_by_loop

Boxes = Tensor | list[Tensor]


def size_pair(size: BroadcastingList2[int]) -> list[int]:
    if not torch.jit.is_scripting():
        return _as_pair(size)
    else:  # noqa: RET505  (TorchScript compiles only this branch, where one int has become two already)
        return size  # type: ignore[return-value]


def _as_pair(size: Any) -> Any:
    is_one = not isinstance(size, Iterable) or getattr(size, "ndim", 1) == 0  # a traced size is a tensor
    return (size, size) if is_one else tuple(size)


def as_int(number: int) -> int:
    """A whole number may come as a float, as from a configuration file."""
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only a branch on this test alone)
        if isinstance(number, float) and number % 1 == 0:
            return int(number)
    return number


def box_table(op: str, boxes: Boxes, like: Tensor, coordinates: int = 4) -> Tensor:
    """`boxes` as one tensor whose rows start with an image index. A list has one tensor for each image."""
    if isinstance(boxes, Tensor):
        return boxes
    if not torch.jit.is_scripting():
        _check_list(op, boxes)
    tables: list[Tensor] = []
    for image, image_boxes in enumerate(boxes):
        if not torch.jit.is_scripting():
            _check_list_entry(op, image_boxes, image, coordinates)
        # Half precision cannot hold an image index above 256.
        wide = image_boxes.to(torch.promote_types(image_boxes.dtype, torch.float32))
        tables.append(nn.functional.pad(wide, [1, 0], value=float(image)))
    if len(tables) == 0:
        return torch.zeros([0, coordinates + 1], dtype=torch.float32, device=like.device)
    return torch.cat(tables)


@torch.jit.unused
def _check_list(op: str, boxes: list[Tensor]) -> None:
    if not isinstance(boxes, Sequence):
        raise TypeError(f"{op}: boxes must be a tensor or a list of tensors, got {type(boxes)}")


@torch.jit.unused
def _check_list_entry(op: str, entry: Tensor, image: int, coordinates: int) -> None:
    if isinstance(entry, torch.fx.Proxy) or torch.jit.is_tracing():
        return
    if not isinstance(entry, Tensor):
        raise TypeError(f"{op}: boxes must be a tensor or a list of tensors, got an entry of {type(entry)}")
    if entry.dim() != 2 or entry.shape[1] != coordinates:
        raise ValueError(f"{op}: boxes[{image}] must have shape [L, {coordinates}], got {list(entry.shape)}")


class RoIModule(nn.Module):
    """Prints the options that its constructor set."""

    def extra_repr(self) -> str:
        options = {name: value for name, value in vars(self).items() if name[0] != "_" and name != "training"}
        return ", ".join(f"{name}={value}" for name, value in options.items())


def _into_channels(tensor: Tensor, dim: int) -> Tensor:
    return tensor.movedim(dim, 1).flatten(1, 2)


def _out_of_channels(tensor: Tensor, batch_size: int) -> Tensor:
    return tensor.unflatten(1, (batch_size, tensor.shape[1] // batch_size))


def _all_rank(tensors: Sequence[Tensor], dims: Sequence[int | None], rank: int) -> bool:
    """Whether all are mapped and well formed. The loop leaves any other case to the operator's own checks."""
    return all(dim is not None and tensor.dim() == rank + 1 for tensor, dim in zip(tensors, dims, strict=True))


def _map_pooling(op: Any, info: Any, in_dims: tuple[Any, ...], maps: Any, boxes: Tensor, *options: Any) -> Any:
    """Mapped features become more channels, and mapped boxes more boxes."""
    single, count = isinstance(maps, Tensor), info.batch_size
    tensors, dims = ([maps], [in_dims[0]]) if single else (maps, in_dims[0] or [None] * len(maps))
    if count and in_dims[1] is None and _all_rank(tensors, dims, 4):
        folded = [_into_channels(tensor, dim) for tensor, dim in zip(tensors, dims, strict=True)]
        return _out_of_channels(op(folded[0] if single else folded, boxes, *options), count), 1
    if all(dim is None for dim in dims) and _all_rank([boxes], [in_dims[1]], 2):
        boxes = boxes.movedim(in_dims[1], 0)
        return op(maps, boxes.flatten(0, 1), *options).unflatten(0, boxes.shape[:2]), 0
    return map_by_loop(op, info, in_dims, maps, boxes, *options)


def _map_backward(
    op: Any, info: Any, in_dims: tuple[Any, ...], grad: Tensor, boxes: Tensor, input_size: list[int], *options: Any
) -> Any:
    count = info.batch_size
    if not (count and in_dims[1] is None and _all_rank([grad], [in_dims[0]], 4)):
        return map_by_loop(op, info, in_dims, grad, boxes, input_size, *options)
    sizes = [size * count if axis % 4 == 1 else size for axis, size in enumerate(input_size)]
    grads = op(_into_channels(grad, in_dims[0]), boxes, sizes, *options)
    if isinstance(grads, Tensor):
        return _out_of_channels(grads, count), 1
    return [_out_of_channels(tensor, count) for tensor in grads], [1] * len(grads)


def register_vmap_rules(name: str, *, looped: Sequence[str] = ()) -> None:
    """Registers the rules of an operator and of its backward, or else of the private operators in `looped`."""
    rules = {name: _map_pooling} | (dict.fromkeys(looped, map_by_loop) or {f"_{name}_backward": _map_backward})
    for op_name, rule in rules.items():
        torch.library.register_vmap(f"mylib::{op_name}", partial(rule, getattr(torch.ops.mylib, op_name).default))
