"""Build the bundled example in datasets/fashion_mnist/: the test images, a small CNN and a tiny transformer.

    pip install torch onnx onnxruntime
    sudo apt install dataset-fashion-mnist     # or --source DIR, with the data set's four .gz files
    python scripts/train_example.py [cnn] [transformer]

The models learn from the 60,000 training images alone, for a fixed number of epochs. The test images only score the
exported file. Training is seeded and uses one thread; another CPU or torch version gives slightly different weights.
"""

import argparse
import gzip
import math
from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

DEBIAN_SOURCE = Path("/usr/share/datasets/fashion-mnist")
DEFAULT_OUTPUT = Path(__file__).resolve().parent.parent / "datasets" / "fashion_mnist"
SIDE = 28
CLASSES = 10
BATCH = 128


class Normalize(nn.Module):
    """Scales pixels to 0..1 inside the model, so that a config needs no preprocessing."""

    def forward(self, image: Tensor) -> Tensor:
        return image * (1 / 255)


class SeparableBlock(nn.Module):
    """A depthwise 3 x 3 and a pointwise convolution, with a shortcut where the shape stays the same."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(inputs, inputs, 3, stride, padding=1, groups=inputs, bias=False)
        self.depthwise_norm = nn.BatchNorm2d(inputs)
        self.depthwise_relu = nn.ReLU()
        self.pointwise = nn.Conv2d(inputs, outputs, 1, bias=False)
        self.pointwise_norm = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU()
        self.has_shortcut = inputs == outputs and stride == 1

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.depthwise_relu(self.depthwise_norm(self.depthwise(features)))
        hidden = self.pointwise_norm(self.pointwise(hidden))
        return self.relu(hidden + features if self.has_shortcut else hidden)


def cnn() -> nn.Module:
    return nn.Sequential(
        OrderedDict(
            normalize=Normalize(),
            stem=nn.Conv2d(1, 16, 3, stride=2, padding=1, bias=False),
            stem_norm=nn.BatchNorm2d(16),
            stem_relu=nn.ReLU(),
            block1=SeparableBlock(16, 32, stride=1),
            block2=SeparableBlock(32, 64, stride=2),
            block3=SeparableBlock(64, 64, stride=1),
            block4=SeparableBlock(64, 128, stride=2),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            classifier=nn.Linear(128, CLASSES),
        )
    )


class PatchEmbedding(nn.Module):
    def __init__(self, patch: int, width: int) -> None:
        super().__init__()
        self.projection = nn.Conv2d(1, width, patch, stride=patch)
        self.tokens = (SIDE // patch) ** 2
        self.width = width
        self.position = nn.Parameter(0.2 * torch.randn(1, self.tokens, width))

    def forward(self, image: Tensor) -> Tensor:
        return self.projection(image).reshape(-1, self.width, self.tokens).transpose(1, 2) + self.position


class Attention(nn.Module):
    """Sizes are constants and the batch is -1, so that the exported graph has no shape arithmetic."""

    def __init__(self, tokens: int, width: int, heads: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)
        self.split_shape = (-1, tokens, heads, width // heads)
        self.merged_shape = (-1, tokens, width)
        self.scale = 1 / math.sqrt(width // heads)

    def forward(self, tokens: Tensor) -> Tensor:
        query = self.query(tokens).reshape(self.split_shape).transpose(1, 2)
        key = self.key(tokens).reshape(self.split_shape).permute(0, 2, 3, 1)
        value = self.value(tokens).reshape(self.split_shape).transpose(1, 2)
        weights = torch.softmax(query @ key * self.scale, dim=-1)
        return self.output((weights @ value).transpose(1, 2).reshape(self.merged_shape))


class EncoderBlock(nn.Module):
    def __init__(self, tokens: int, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(tokens, width, heads)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            OrderedDict(expand=nn.Linear(width, 2 * width), gelu=nn.GELU(), project=nn.Linear(2 * width, width))
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attention(self.attention_norm(tokens))
        return tokens + self.mlp(self.mlp_norm(tokens))


class MeanOverTokens(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.mean(dim=1)


def transformer() -> nn.Module:
    embedding = PatchEmbedding(patch=7, width=64)
    return nn.Sequential(
        OrderedDict(
            normalize=Normalize(),
            embedding=embedding,
            block1=EncoderBlock(embedding.tokens, embedding.width, heads=4),
            block2=EncoderBlock(embedding.tokens, embedding.width, heads=4),
            norm=nn.LayerNorm(embedding.width),
            pool=MeanOverTokens(),
            classifier=nn.Linear(embedding.width, CLASSES),
        )
    )


# Each model's constructor, epochs and peak learning rate.
RECIPES = {"cnn": (cnn, 6, 1e-2), "transformer": (transformer, 8, 3e-3)}


def read_split(source: Path, split: str) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Read IDX files, whose headers take 16 bytes for images and 8 for labels."""
    pixels = gzip.decompress((source / f"{split}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((source / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    images = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 1, SIDE, SIDE)
    return images, np.frombuffer(labels, np.uint8, offset=8).astype(np.int64)


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int, peak_rate: float) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    steps = epochs * math.ceil(len(images) / BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, peak_rate, total_steps=steps)
    model.train()
    for epoch in range(1, epochs + 1):
        total_loss = 0.0
        for batch in torch.randperm(len(images)).split(BATCH):
            loss = nn.functional.cross_entropy(model(images[batch].float()), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total_loss += loss.item() * len(batch)
        print(f"epoch {epoch} of {epochs}: loss {total_loss / len(images):.3f}", flush=True)


def export(model: nn.Module, path: Path) -> None:
    torch.onnx.export(
        model.eval(),
        (torch.zeros(2, 1, SIDE, SIDE),),
        str(path),
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


def top1(path: Path, images: NDArray[np.uint8], labels: NDArray[np.int64]) -> float:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    batches = np.array_split(images.astype(np.float32), 100)
    logits = np.concatenate([session.run(None, {"image": batch})[0] for batch in batches])
    return float(np.mean(logits.argmax(axis=1) == labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(RECIPES)} (default: both)")
    parser.add_argument("--source", type=Path, default=DEBIAN_SOURCE, metavar="DIR", help="default: %(default)s")
    parser.add_argument(
        "--output", type=Path, default=DEFAULT_OUTPUT, metavar="DIR", help="default: datasets/fashion_mnist/"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in RECIPES]:
        parser.error(f"unknown model {unknown[0]!r}; choose from {', '.join(RECIPES)}")
    try:
        train_images, train_labels = read_split(arguments.source, "train")
        test_images, test_labels = read_split(arguments.source, "t10k")
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing. Install Debian's dataset-fashion-mnist, or pass --source DIR")

    arguments.output.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(arguments.output / "test.npz", image=test_images, label=test_labels)
    torch.set_num_threads(1)
    for name in arguments.names or RECIPES:
        build, epochs, peak_rate = RECIPES[name]
        torch.manual_seed(0)
        model = build()
        # Depthwise convolutions train faster on a CPU with channels last.
        model.to(memory_format=torch.channels_last)
        train(model, torch.tensor(train_images), torch.tensor(train_labels), epochs, peak_rate)
        path = arguments.output / f"{name}.onnx"
        export(model.to(memory_format=torch.contiguous_format), path)
        print(f"{path}: {path.stat().st_size / 1e3:.0f} kB, test top-1 {top1(path, test_images, test_labels):.4f}")


if __name__ == "__main__":
    main()
