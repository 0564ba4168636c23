"""Declares a small convolutional classifier, and trains it on scikit-learn's digits with its backward graph."""

import argparse

import torch
from sklearn.datasets import load_digits
from tqdm import trange

from mylib import layers as L


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--draw", metavar="FILE.svg", help="draw the backward graph")
    options = parser.parse_args()
    torch.manual_seed(0)

    with L.Program() as program:
        image = L.data("image", [None, 1, 8, 8])
        label = L.data("label", [None], dtype=torch.int64)
        edges = L.conv2d(image, 16, 3, padding=1, act="relu")
        parts = L.conv2d(edges, 32, 3, stride=2, padding=1, act="relu")
        probabilities = L.fc(parts, 10, act="softmax")
        loss = L.mean(L.cross_entropy(probabilities, label))
    model, step = program.module(probabilities), program.backward(loss)
    if options.draw:
        step.draw(options.draw)

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    held_out, training = torch.randperm(len(images)).tensor_split([len(images) // 4])

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in (progress := trange(options.epochs, unit="epoch")):
        for batch in training[torch.randperm(len(training))].split(64):
            value, gradients = step(image=images[batch], label=labels[batch])
            for name, gradient in gradients.items():
                model.get_parameter(name).grad = gradient
            optimizer.step()
        progress.set_postfix(loss=f"{value:.3f}")

    correct = model(images[held_out]).argmax(1) == labels[held_out]
    print(f"accuracy on {len(held_out)} held-out images: {correct.float().mean():.1%}")


if __name__ == "__main__":
    main()
