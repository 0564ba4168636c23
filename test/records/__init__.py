"""One record per operator. It feeds the suite in test/contract/, the fuzzer and the CUDA checks.

A file here lists its records in `RECORDS`; files whose name starts with `_` are helpers. `Record` explains every field.

    from records import BadInput, Draw, Record

    def sample(draw: Draw) -> dict:
        images, height, width = draw.extent(2, 3, 4), draw.extent(4, 12, 60), draw.extent(4, 12, 60)
        return {
            "input": draw.normal(images, draw.extent(2, 37, 96), height, width),
            "boxes": torch.cat([draw.indices(images, draw.count, 1), draw.boxes(draw.count, height, width)], 1),
            "output_size": [draw.extent(2, 4, 7), draw.extent(2, 4, 7)],
            "aligned": draw.choice(False, True),
        }

    RECORDS = [
        Record(
            name="crop",
            schemas=("mylib::crop(Tensor input, ...) -> Tensor", "mylib::_crop_backward(Tensor grad, ...) -> Tensor"),
            sample=sample,
            reference=plain_crop,
            data=("input",),
            coordinates=("boxes",),
            differentiable=("input",),
            bad_inputs=(BadInput("short rows", lambda a: {"boxes": a["boxes"][:, :3]}, "boxes must have shape"),),
            module=lambda a: (ops.Crop(a["output_size"], a["aligned"]), (a["input"], a["boxes"])),
        )
    ]

`pytest test/contract -k crop` then checks all that an operator must do.
"""

import functools
import importlib
import pkgutil

from records._compare import as_tuple, assert_identical, assert_matches
from records._draw import Draw
from records._record import (
    FLOAT_DTYPES,
    Arguments,
    BadInput,
    Record,
    for_reference,
    map_tensors,
    tensors_in,
    upstream_gradient,
)

__all__ = [
    "FLOAT_DTYPES",
    "Arguments",
    "BadInput",
    "Draw",
    "Record",
    "all_records",
    "as_tuple",
    "assert_identical",
    "assert_matches",
    "for_reference",
    "map_tensors",
    "tensors_in",
    "upstream_gradient",
]


@functools.cache
def all_records() -> dict[str, Record]:
    """The records of every file in this folder, by operator name."""
    files = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    return {record.name: record for file in files for record in importlib.import_module(f"{__name__}.{file}").RECORDS}
