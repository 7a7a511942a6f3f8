"""Yolo-Fastest in PyTorch, channels last, from the same cfg and weights."""

import numpy as np
import torch
from torch import nn

from experiments.common import WEIGHTS


class Darknet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        lines = (
            line.split("#")[0].replace(" ", "")
            for line in WEIGHTS.with_suffix(".cfg").read_text().splitlines()
        )
        self.sections = [
            {"kind": text.split("]")[0], **dict(line.split("=") for line in text.split() if "=" in line)}
            for text in "\n".join(lines).split("[")[2:]
        ]
        self.blocks, channels = nn.ModuleDict(), [3]
        for number, keys in enumerate(self.sections):
            width = channels[-1]
            if keys["kind"] == "convolutional":
                self.blocks[str(number)], width = _block(width, keys), int(keys["filters"])
            elif keys["kind"] == "route":
                width = sum(channels[1:][int(index)] for index in keys["layers"].split(","))
            channels.append(width)
        self._load()
        self.to(memory_format=torch.channels_last)

    def _load(self) -> None:
        values = torch.from_numpy(np.fromfile(WEIGHTS, "<f4", offset=20))
        for conv, *rest in self.blocks.values():
            norm = rest[0] if conv.bias is None else None
            stored = [norm.bias, norm.weight, norm.running_mean, norm.running_var] if norm else [conv.bias]
            for tensor in (*stored, conv.weight):
                tensor.data.copy_(values[: tensor.numel()].reshape(tensor.shape))
                values = values[tensor.numel() :]

    def folded(self) -> "Darknet":
        """In inference mode, with each batch norm inside its convolution."""
        for block in self.eval().blocks.values():
            if block[0].bias is None:
                block[0] = nn.utils.fuse_conv_bn_eval(block[0], block.pop(1))
        return self.to(memory_format=torch.channels_last)

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        outputs, heads = [], []
        for number, keys in enumerate(self.sections):
            match keys["kind"]:
                case "convolutional":
                    x = self.blocks[str(number)](x)
                case "route":
                    x = torch.cat([outputs[int(index)] for index in keys["layers"].split(",")], 1)
                case "shortcut":
                    x = x + outputs[int(keys["from"])]
                case "upsample":
                    x = nn.functional.interpolate(x, scale_factor=2)
                case "maxpool":
                    x = nn.functional.max_pool2d(x, int(keys["size"]), 1, int(keys["size"]) // 2)
                case "yolo":
                    heads.append(x)
            outputs.append(x)
        return heads


def _block(inputs: int, keys: dict[str, str]) -> nn.Sequential:
    outputs, size, has_norm = int(keys["filters"]), int(keys["size"]), "batch_normalize" in keys
    groups = int(keys.get("groups", 1))
    layers = [
        nn.Conv2d(inputs, outputs, size, int(keys["stride"]), size // 2, groups=groups, bias=not has_norm)
    ]
    layers += [nn.BatchNorm2d(outputs)] * has_norm + [nn.LeakyReLU(0.1, inplace=True)] * (
        keys["activation"] == "leaky"
    )
    return nn.Sequential(*layers)
