"""Fetch pretrained models from the Hugging Face Hub and export them to ONNX, for the configs in configs/.

    pip install torch transformers onnx onnxruntime
    python scripts/fetch_models.py                                # all four, into models/
    python scripts/fetch_models.py distilbert_sst2 --text dev.tsv # one model, and its tokenized data

No data set is fetched. --text tokenizes your own sentences into NAME.npz, beside each text model.
A model that is already in the output folder is kept: delete its file to export it again.
"""

import argparse
import csv
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModelForImageClassification, AutoModelForSequenceClassification, AutoTokenizer

REPOSITORIES = {
    "resnet18": "timm/resnet18.a1_in1k",
    "distilbert_sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "vit": "google/vit-base-patch16-224",
    "minilm": "Xenova/all-MiniLM-L6-v2",
}
TEXT_INPUTS = {
    "distilbert_sst2": ["input_ids", "attention_mask"],
    "minilm": ["input_ids", "attention_mask", "token_type_ids"],
}
DEFAULT_OUTPUT = Path(__file__).resolve().parent.parent / "models"


class ResidualBlock(nn.Module):
    """Two 3 x 3 convolutions and a shortcut. Attribute names are the checkpoint's, and become the node names."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.act1 = nn.ReLU()
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.act2 = nn.ReLU()
        self.downsample: nn.Module = nn.Identity()
        if stride != 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.act1(self.bn1(self.conv1(features)))
        return self.act2(self.bn2(self.conv2(hidden)) + self.downsample(features))


def resnet18() -> nn.Module:
    """ResNet-18 is built here because timm needs a torchvision build that matches torch's exactly."""
    model = nn.Sequential()
    model.add_module("conv1", nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False))
    model.add_module("bn1", nn.BatchNorm2d(64))
    model.add_module("act1", nn.ReLU())
    model.add_module("maxpool", nn.MaxPool2d(3, stride=2, padding=1))
    stages = [(64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)]
    for number, (inputs, outputs, stride) in enumerate(stages, start=1):
        stage = nn.Sequential(ResidualBlock(inputs, outputs, stride), ResidualBlock(outputs, outputs, 1))
        model.add_module(f"layer{number}", stage)
    model.add_module("global_pool", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    model.add_module("fc", nn.Linear(512, 1000))
    model.load_state_dict(load_file(hf_hub_download(REPOSITORIES["resnet18"], "model.safetensors")))
    return model


def random_images(input_name: str, batch: int) -> dict[str, Tensor]:
    return {input_name: torch.randn(batch, 3, 224, 224)}


def random_tokens(batch: int, length: int) -> dict[str, Tensor]:
    # Without padding, transformers may drop the mask, and the traced graph would then ignore it.
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, length // 2 :] = 0
    return {"input_ids": torch.randint(1000, 30000, (batch, length)) * mask, "attention_mask": mask}


def export(model: nn.Module, traced: dict[str, Tensor], checked: dict[str, Tensor], path: Path) -> None:
    """Trace the model on one batch and check the file on a batch of another shape, which shows a frozen dimension."""
    model.eval()
    axes = {name: {0: "batch", 1: "sequence"} if value.ndim == 2 else {0: "batch"} for name, value in traced.items()}
    with torch.no_grad():
        torch.onnx.export(
            model,
            tuple(traced.values()),
            str(path),
            input_names=list(traced),
            output_names=["logits"],
            dynamic_axes={**axes, "logits": {0: "batch"}},
            opset_version=17,
            dynamo=False,
        )
        result = model(*checked.values())
    expected = result if isinstance(result, Tensor) else result.logits
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {name: value.numpy() for name, value in checked.items()})
    np.testing.assert_allclose(logits, expected.numpy(), atol=1e-3, err_msg="The export does not match torch.")


def fetch(name: str, path: Path) -> None:
    torch.manual_seed(0)
    repository = REPOSITORIES[name]
    # An interrupted or wrong export must not be taken for a finished one on the next run.
    partial = path.with_suffix(".partial")
    if name == "resnet18":
        export(resnet18(), random_images("input", 1), random_images("input", 2), partial)
    elif name == "vit":
        model = AutoModelForImageClassification.from_pretrained(repository, attn_implementation="eager")
        export(model, random_images("pixel_values", 1), random_images("pixel_values", 2), partial)
    elif name == "distilbert_sst2":
        model = AutoModelForSequenceClassification.from_pretrained(repository, attn_implementation="eager")
        export(model, random_tokens(2, 16), random_tokens(3, 25), partial)
    else:
        shutil.copyfile(hf_hub_download(repository, "onnx/model.onnx"), partial)
    partial.replace(path)


def read_sentences(path: Path) -> tuple[list[str], list[int]]:
    """Read a tab-separated file with a `sentence` column. The labels are empty if it has no `label` column."""
    sentences: list[str] = []
    labels: list[int] = []
    with path.open(encoding="utf-8-sig", newline="") as file:
        # SST-2 does not quote its fields, so a quotation mark is part of the sentence.
        reader = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        header = [column.strip().lower() for column in next(reader, [])]
        if "sentence" not in header:
            raise ValueError("the first line must name the columns, one of them `sentence`, with tabs between them")
        for fields in reader:
            if not "".join(fields).strip():
                continue
            if len(fields) != len(header):
                raise ValueError(f"line {reader.line_num} has {len(fields)} columns and the header has {len(header)}")
            row = dict(zip(header, fields, strict=True))
            sentences.append(row["sentence"])
            if "label" in row:
                if row["label"].strip() not in ("0", "1"):
                    raise ValueError(f"line {reader.line_num} has the label {row['label']!r}; use 0 or 1")
                labels.append(int(row["label"]))
    if not sentences:
        raise ValueError("there are no sentences under the header")
    return sentences, labels


def tokenize(name: str, sentences: list[str], labels: list[int], length: int, path: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORIES[name])
    too_long = sum(len(ids) > length for ids in tokenizer(sentences)["input_ids"])
    tokens = tokenizer(sentences, padding="max_length", truncation=True, max_length=length, return_token_type_ids=True)
    arrays = {key: np.array(tokens[key], dtype=np.int64) for key in TEXT_INPUTS[name]}
    if labels and name == "distilbert_sst2":
        arrays["label"] = np.array(labels, dtype=np.int64)
    np.savez_compressed(path, allow_pickle=False, **arrays)
    print(f"{path}: {len(sentences)} sentences, {too_long} of them cut to {length} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(REPOSITORIES)} (default: all)")
    parser.add_argument("--output", type=Path, default=DEFAULT_OUTPUT, metavar="DIR", help="default: models/")
    parser.add_argument("--text", type=Path, metavar="TSV", help="columns `sentence` and, optionally, `label` (0 or 1)")
    parser.add_argument("--length", type=int, default=64, help="tokens a sentence is padded or cut to (default: 64)")
    arguments = parser.parse_args()

    names = arguments.names or list(REPOSITORIES)
    if unknown := [name for name in names if name not in REPOSITORIES]:
        parser.error(f"unknown model {unknown[0]!r}; choose from {', '.join(REPOSITORIES)}")
    if not 3 <= arguments.length <= 512:
        parser.error("--length must be from 3 to 512")
    sentences: list[str] = []
    labels: list[int] = []
    if arguments.text:
        if not TEXT_INPUTS.keys() & names:
            parser.error(f"--text needs a text model: {' or '.join(TEXT_INPUTS)}")
        try:
            sentences, labels = read_sentences(arguments.text)
        except UnicodeDecodeError:
            parser.error(f"{arguments.text}: save the file as UTF-8")
        except (OSError, ValueError) as error:
            parser.error(f"{arguments.text}: {error}")

    arguments.output.mkdir(parents=True, exist_ok=True)
    for name in names:
        path = arguments.output / f"{name}.onnx"
        if path.exists():
            print(f"{path}: already there")
        else:
            fetch(name, path)
            print(f"{path}: {path.stat().st_size / 1e6:.0f} MB")
        if sentences and name in TEXT_INPUTS:
            tokenize(name, sentences, labels, arguments.length, path.with_suffix(".npz"))


if __name__ == "__main__":
    main()
