from records import BadInput, Draw, Record


def sample(draw: Draw) -> dict:
    shape = [draw.extent(3, 9, 9) for _ in range(draw.integer(0, 3))]
    shape.insert(draw.integer(0, len(shape)), 0)
    return {"input": draw.normal(draw.count, draw.extent(3, 9, 64)), "shape": shape}


def reference(input, shape):
    return input.flatten()[:0].reshape(shape)


RECORDS = [
    Record(
        name="new_empty_tensor",
        schemas=(
            "mylib::new_empty_tensor(Tensor input, SymInt[] shape) -> Tensor",
            "mylib::_new_empty_tensor_backward(Tensor grad, SymInt[] input_shape) -> Tensor",
        ),
        sample=sample,
        reference=reference,
        data=("input",),
        differentiable=("input",),
        bad_inputs=(
            BadInput("elements", {"shape": [2, 3]}, r"shape must have a size of 0.*got \[2, 3\]"),
            BadInput("a scalar", {"shape": []}, "shape must have a size of 0"),
            BadInput("a count that wraps to 0", {"shape": [2**32, 2**32]}, "shape must have a size of 0"),
            BadInput("strides that overflow", {"shape": [0, 3, 2**62]}, "in shape must multiply to less than"),
            BadInput("negative size", {"shape": [0, -1]}, r"shape must have no negative size, got \[0, -1\]"),
        ),
    )
]
