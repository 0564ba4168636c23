import torch
import torchvision

from mylib import ops
from records import BadInput, Draw, Record
from records import _roi_references as references


def output_size(draw: Draw, sensitive=False):
    most = (2, 4, 5) if sensitive else (3, draw.choice(3, 7, 19), 7)
    return [draw.extent(*most), draw.extent(*most)]


def box_rows(draw: Draw, images, height, width):
    return torch.cat([draw.indices(images, draw.count, 1), draw.boxes(draw.count, height, width)], 1)


def pooling_sample(draw: Draw, sensitive=False):
    images, height, width = draw.extent(2, 3, 3), draw.extent(4, 14, 40), draw.extent(4, 40, 60)
    size, scale = output_size(draw, sensitive), draw.choice(1.0, 0.25, 0.3)
    if sensitive:
        channels = draw.extent(1, draw.choice(2, 18), 18) * size[0] * size[1]
    else:
        channels = draw.extent(3, draw.choice(3, 37), draw.choice(4, 80))
    return {
        "input": draw.normal(images, channels, height, width),
        "boxes": box_rows(draw, images, height / scale, width / scale),
        "output_size": size,
        "spatial_scale": scale,
    }


def sampling(draw: Draw):
    return {"sampling_ratio": draw.choice(-1, 0, 1, 2, 3)}


def align_sample(draw: Draw):
    return pooling_sample(draw) | sampling(draw) | {"aligned": draw.choice(False, True)}


def rotated_sample(draw: Draw):
    sample = align_sample(draw)
    index, low, high = sample["boxes"].split([1, 2, 2], 1)
    return sample | {"boxes": torch.cat([index, (low + high) / 2, high - low, draw.uniform(-400, 400, len(low), 1)], 1)}


def pyramid_sample(draw: Draw):
    images, channels, levels = draw.extent(2, 3, 3), draw.extent(2, 20, 48), min(draw.extent(3, 4, 4), 8)
    height, width = draw.extent(4, 20, 48), draw.extent(4, 44, 64)
    return {
        "features": [draw.normal(images, channels, -(-height >> i), -(-width >> i)) for i in range(levels)],
        "boxes": box_rows(draw, images, 4 * height, 4 * width),
        "output_size": output_size(draw),
        "scales": [2.0 ** -(2 + i) for i in range(levels)],
        **sampling(draw),
        "aligned": False,
        "canonical_scale": draw.choice(3.0, 4.0) * (height * width) ** 0.5,
        "canonical_level": draw.choice(4, 5),
    }


def torchvision_pyramid(features, boxes, output_size, scales, sampling_ratio, aligned, **canonical):
    maps = {str(i): feature for i, feature in enumerate(features)}
    module = torchvision.ops.MultiScaleRoIAlign(list(maps), output_size, sampling_ratio)
    module.scales = list(scales)
    module.map_levels = torchvision.ops.poolers.LevelMapper(2, 1 + len(maps), **canonical)
    per_image = [boxes[boxes[:, 0] == image, 1:] for image in range(len(features[0]))]
    return module(maps, per_image, [])[boxes[:, 0].argsort(stable=True).argsort()]


def with_batch_index(value):
    def change(arguments):
        boxes = arguments["boxes"].clone()
        boxes[3, 0] = value(len(arguments["input"] if "input" in arguments else arguments["features"][0]))
        return {"boxes": boxes}

    return change


SHARED_FAULTS = (
    BadInput("short rows", lambda a: {"boxes": a["boxes"][:, :4]}, r"boxes must have shape \[K, \d\]"),
    BadInput("one box", lambda a: {"boxes": a["boxes"][0]}, r"boxes must have shape \[K, \d\]"),
    BadInput("bool boxes", lambda a: {"boxes": a["boxes"].bool()}, "boxes must be float64"),
    BadInput("negative size", {"output_size": [2, -1]}, "output_size must be from"),
    BadInput("huge size", {"output_size": [10**6, 10**6]}, "output_size must be from"),
    BadInput("three sizes", {"output_size": [2, 2, 2]}, "output_size must be an int or"),
    BadInput("index -1", with_batch_index(lambda n: -1), "row 3 of boxes has batch index -1", needs_values=True),
    BadInput("index N", with_batch_index(lambda n: n), "row 3 of boxes has batch index", needs_values=True),
    BadInput("index NaN", with_batch_index(lambda n: torch.nan), "row 3 of boxes has batch index", needs_values=True),
)
ONE_MAP_FAULTS = (
    *SHARED_FAULTS,
    BadInput("no batch", lambda a: {"input": a["input"][0]}, r"input must have shape \[N, C, H, W\]"),
    BadInput("no rows", lambda a: {"input": a["input"][:, :, :0]}, "input must have a positive height and width"),
    BadInput("integer input", lambda a: {"input": a["input"].int()}, "input must be float64"),
    BadInput("NaN scale", {"spatial_scale": torch.nan}, "spatial_scale must be finite"),
)
HUGE_RATIO = BadInput("huge ratio", {"sampling_ratio": 10**9}, "sampling_ratio must be at most 1024")
NO_BINS = BadInput("no bins", {"output_size": [0, 2]}, "output_size must be from 1")
ODD_CHANNELS = BadInput("odd channels", {"output_size": [31, 31]}, "input must have a multiple of 961 channels")

POOLING = "(Tensor input, Tensor boxes, SymInt[2] output_size, float spatial_scale=1."
BACKWARD = "_backward(Tensor grad, Tensor boxes, SymInt[] input_size, bool channels_last, "


def one_map_record(name, module_type, sample, faults, schemas, **fields):
    def module(arguments):
        options = {key: value for key, value in arguments.items() if key not in ("input", "boxes")}
        return module_type(**options), (arguments["input"], arguments["boxes"])

    return Record(
        name=name,
        schemas=tuple(f"mylib::{schema}" for schema in schemas),
        sample=sample,
        reference=getattr(references, name),
        data=("input",),
        coordinates=("boxes",),
        differentiable=("input",),
        bad_inputs=(*ONE_MAP_FAULTS, *faults),
        torchvision=getattr(torchvision.ops, name, None),
        module=module,
        **fields,
    )


RECORDS = [
    one_map_record(
        "roi_align",
        ops.RoIAlign,
        align_sample,
        [HUGE_RATIO],
        [
            f"roi_align{POOLING}, int sampling_ratio=-1, bool aligned=False) -> Tensor",
            f"_roi_align{BACKWARD}float spatial_scale, int sampling_ratio, bool aligned) -> Tensor",
        ],
    ),
    one_map_record(
        "roi_align_rotated",
        ops.RoIAlignRotated,
        rotated_sample,
        [HUGE_RATIO, NO_BINS],
        [
            f"roi_align_rotated{POOLING}, int sampling_ratio=-1, bool aligned=True) -> Tensor",
            f"_roi_align_rotated{BACKWARD}float spatial_scale, int sampling_ratio, bool aligned) -> Tensor",
        ],
    ),
    one_map_record(
        "roi_pool",
        ops.RoIPool,
        pooling_sample,
        [],
        [
            f"roi_pool{POOLING}) -> Tensor",
            f"_roi_pool{BACKWARD}Tensor argmax) -> Tensor",
            "_roi_pool_with_argmax(Tensor input, Tensor boxes, SymInt[2] output_size, float spatial_scale) "
            "-> (Tensor, Tensor)",
            "_roi_pool_gather(Tensor input, Tensor boxes, Tensor argmax) -> Tensor",
        ],
    ),
    one_map_record(
        "ps_roi_align",
        ops.PSRoIAlign,
        lambda draw: pooling_sample(draw, sensitive=True) | sampling(draw),
        [HUGE_RATIO, NO_BINS, ODD_CHANNELS],
        [
            f"ps_roi_align{POOLING}, int sampling_ratio=-1) -> Tensor",
            f"_ps_roi_align{BACKWARD}float spatial_scale, int sampling_ratio) -> Tensor",
        ],
    ),
    one_map_record(
        "ps_roi_pool",
        ops.PSRoIPool,
        lambda draw: pooling_sample(draw, sensitive=True),
        [NO_BINS, ODD_CHANNELS],
        [f"ps_roi_pool{POOLING}) -> Tensor", f"_ps_roi_pool{BACKWARD}float spatial_scale) -> Tensor"],
        torchvision_gradients=False,
    ),
    Record(
        name="multiscale_roi_align",
        schemas=(
            "mylib::multiscale_roi_align(Tensor[] features, Tensor boxes, SymInt[2] output_size, float[] scales, "
            "int sampling_ratio=-1, bool aligned=False, float canonical_scale=224., int canonical_level=4) -> Tensor",
            "mylib::_multiscale_roi_align_backward(Tensor grad, Tensor boxes, SymInt[] input_size, "
            "int[] channels_last, float[] scales, int sampling_ratio, bool aligned, float canonical_scale, "
            "int canonical_level) -> Tensor[]",
        ),
        sample=pyramid_sample,
        reference=references.multiscale_roi_align,
        data=("features",),
        coordinates=("boxes",),
        differentiable=("features",),
        bad_inputs=(
            *SHARED_FAULTS,
            HUGE_RATIO,
            NO_BINS,
            BadInput("no maps", {"features": [], "scales": []}, "features must hold 1 to 16 maps"),
            BadInput("extra scale", lambda a: {"scales": [1.0, *a["scales"]]}, "scales must have one entry for each"),
            BadInput("zero scale", lambda a: {"scales": [0.0, *a["scales"][1:]]}, "scales must be positive"),
            BadInput(
                "coarsest first",
                lambda a: {"features": a["features"][:1] * 2, "scales": [0.125, 0.25]},
                "scales must go from the finest",
            ),
            BadInput(
                "other channels",
                lambda a: {"features": [a["features"][0], a["features"][0][:, 1:]], "scales": [0.25, 0.125]},
                "same batch size and channels",
            ),
            BadInput(
                "other dtype",
                lambda a: {"features": [a["features"][0], a["features"][0].double()], "scales": [0.25, 0.125]},
                "all features must have one dtype",
            ),
            BadInput("no canonical scale", {"canonical_scale": 0.0}, "canonical_scale must be positive"),
        ),
        torchvision=torchvision_pyramid,
    ),
]
