"""Trains a small detector with masks on synthetic shapes, scores it, and ships it as one ONNX file.

docs/tutorial.md walks through it.
"""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from tqdm import trange

from examples.detector import scoring
from examples.detector.model import Detector, Predictor, loss_of
from examples.detector.scenes import Batch, draw_batch

BATCH_SIZE, LEARNING_RATE = 16, 2e-2
Runtime = Callable[[Tensor], scoring.Found]


def train(detector: Detector, steps: int, device: torch.device, compiled: bool) -> None:
    def step_loss(batch: Batch) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            return loss_of(detector(batch.images), detector.points, batch)

    forward = torch.compile(step_loss, fullgraph=True) if compiled else step_loss
    optimiser = torch.optim.AdamW(detector.to(device).parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, LEARNING_RATE, total_steps=steps, pct_start=0.1)
    generator = torch.Generator().manual_seed(0)
    for step in (bar := trange(steps, desc="Training")):
        loss = forward(draw_batch(BATCH_SIZE, generator).to(device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 20 == 0:  # reading the loss waits for a GPU
            bar.set_postfix(loss=f"{loss.item():.2f}")
    detector.cpu()


def runtimes(model: Path) -> dict[str, Runtime]:
    """Neither needs mylib."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # neither reports to its makers, either
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import onnxruntime
    import openvino

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    network = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def as_tensors(arrays: tuple) -> scoring.Found:
        boxes, scores, labels, masks = map(torch.tensor, arrays)
        return boxes, scores, labels, masks

    return {
        "ONNX Runtime": lambda image: as_tensors(session.run(None, {"image": image.numpy()})),
        "OpenVINO": lambda image: as_tensors(network(image.numpy()).to_tuple()),
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="default: %(default)s")
    parser.add_argument("--no-compile", action="store_true", help="train without torch.compile")
    parser.add_argument("--device", type=torch.device, default="cpu", help="where to train (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("out/detector"), help="default: %(default)s")
    options = parser.parse_args(argv)
    if options.steps < 20:
        parser.error(f"--steps must be at least 20, got {options.steps}")
    options.out.mkdir(parents=True, exist_ok=True)
    truth, detections, model, picture = (
        options.out / name for name in ("truth.json", "detections.json", "detector.onnx", "detections.png")
    )

    torch.manual_seed(0)
    detector = Detector()
    train(detector, options.steps, options.device, not options.no_compile)

    unseen = draw_batch(100, torch.Generator().manual_seed(1))
    scoring.write_truth(unseen, truth)
    predictor = Predictor(detector).eval().requires_grad_(False)
    names = ["boxes", "scores", "labels", "masks"]
    torch.onnx.export(predictor, (unseen.images[0],), model, output_names=names, external_data=False, verbose=False)

    print(f"mAP on {len(unseen.images)} new pictures:")
    for name, predict in (runtimes(model) | {"PyTorch": predictor.forward}).items():
        found = [predict(image) for image in unseen.images]
        scoring.write_detections(found, detections)
        boxes, masks = (scoring.mean_average_precision(truth, detections, kind) for kind in ("bbox", "segm"))
        print(f"  {name:14}boxes {boxes:.3f}  masks {masks:.3f}")
    scoring.draw(unseen.images[:8], found).save(picture)
    print(f"Picture: {picture}\nCOCO JSON: {detections}\nModel: {model}")


if __name__ == "__main__":
    main()
