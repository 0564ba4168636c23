import torch
import torchvision

from mylib.ops._definition import definition_of
from records import BadInput, Draw, Record
from records._boxes import BAD_REDUCTION, NONE_MEAN_SUM


def sample(draw: Draw) -> dict:
    shape = (draw.count_up_to(3, 30, 1500), *draw.choice((), (2,)), draw.extent(4, 30, 91))
    soft = draw.uniform(0.02, 0.98, *shape)
    return {
        "inputs": 2 * draw.normal(*shape),
        # Finite differences would step outside 0 to 1.
        "targets": soft if draw.size == "tiny" or draw.choice(False, True) else soft.round(),
        "alpha": draw.choice(0.25, 0.25, 0.9, -1.0),
        "gamma": draw.choice(2.0, 2.0, 2.0, 0.0, 0.5, 1.0, 1.5, 3.3),
        "reduction": draw.choice(*NONE_MEAN_SUM),
    }


def sample_with_tensors(draw: Draw) -> dict:
    arguments = sample(draw)
    sizes = arguments["inputs"].shape

    def shape():
        return draw.choice((), sizes[-1:], sizes[-1:], (sizes[0], *[1] * (len(sizes) - 1)), (*sizes[1:-1], 1), sizes)

    alpha, gamma = draw.uniform(0.05, 0.95, *shape()), draw.uniform(0.2, 3, *shape())
    return arguments | {"alpha": alpha, "gamma": draw.choice(gamma, gamma, torch.tensor(2.0, dtype=torch.float64))}


def result_dtypes(arguments):
    dtype = arguments["inputs"].dtype
    return (dtype if arguments["reduction"] == "none" else torch.promote_types(dtype, torch.float32),)


RECORDS = [
    Record(
        name="sigmoid_focal_loss",
        schemas=(
            "mylib::sigmoid_focal_loss(Tensor inputs, Tensor targets, float alpha=0.25, float gamma=2., "
            'str reduction="none") -> Tensor',
            "mylib::_sigmoid_focal_loss_backward(Tensor grad, Tensor inputs, Tensor targets, float alpha, float gamma, "
            "str reduction, bool[2] needed) -> Tensor[]",
        ),
        sample=sample,
        reference=definition_of("sigmoid_focal_loss"),
        data=("inputs", "targets"),
        differentiable=("inputs", "targets"),
        result_dtypes=result_dtypes,
        bad_inputs=(
            BadInput("class indices", lambda a: {"targets": a["targets"][..., 0]}, "targets must have shape"),
            BadInput("integer logits", lambda a: {"inputs": a["inputs"].long()}, "inputs must be .* got Long"),
            BadInput("alpha above 1", {"alpha": 1.5}, "alpha must be from 0 to 1, or -1, got 1.5"),
            BadInput("NaN gamma", {"gamma": float("nan")}, "gamma must be finite"),
            BAD_REDUCTION,
        ),
        torchvision=torchvision.ops.sigmoid_focal_loss,
    ),
    Record(
        name="_broadcast_focal_loss",
        schemas=(
            "mylib::_broadcast_focal_loss(Tensor inputs, Tensor targets, Tensor alpha, Tensor gamma, str reduction) "
            "-> Tensor",
            "mylib::_broadcast_focal_loss_backward(Tensor grad, Tensor inputs, Tensor targets, Tensor alpha, "
            "Tensor gamma, str reduction, bool[4] needed) -> Tensor[]",
        ),
        sample=sample_with_tensors,
        reference=definition_of("_broadcast_focal_loss"),
        data=("inputs", "targets", "alpha", "gamma"),
        differentiable=("inputs", "targets", "alpha", "gamma"),
        result_dtypes=result_dtypes,
        bad_inputs=(
            BadInput("too many alphas", {"alpha": torch.zeros(999)}, "alpha must broadcast to the shape of inputs"),
            BadInput("a further dimension", {"gamma": torch.ones(1, 1, 1, 1)}, "gamma must broadcast"),
            BadInput("bool gamma", {"gamma": torch.tensor(True)}, "gamma must be .* got Bool"),
            BadInput("alpha above 1", {"alpha": torch.tensor([1.5])}, "alpha must be from 0 to 1", needs_values=True),
            BadInput("NaN gamma", {"gamma": torch.tensor([torch.nan])}, "gamma must be finite", needs_values=True),
            BAD_REDUCTION,
        ),
    ),
]
