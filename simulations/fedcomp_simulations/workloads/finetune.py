"""The finetune workload: a pretrained ResNet-18, with BatchNorm, on Fashion-MNIST."""

from collections import OrderedDict

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

from .fashion import Fashion

# ImageNet weights by Wightman, Touvron and Jégou (2021), under Apache 2.0.
_WEIGHTS = "timm/resnet18.a1_in1k"


class FineTune(Fashion):
    """The head is new, and every layer is trained with AdamW. The weights are downloaded."""

    local_steps = 10
    _test_examples = 5000

    def _new_network(self) -> nn.Module:
        network = _resnet18()
        weights = load_file(hf_hub_download(_WEIGHTS, "model.safetensors"))
        weights["conv1.weight"] = weights["conv1.weight"].sum(dim=1, keepdim=True)  # For grey.
        head = network.get_submodule("fc").state_dict(prefix="fc.")
        network.load_state_dict(weights | head)
        return network

    def _optimizer(self) -> torch.optim.Optimizer:
        parameters = self._network.parameters()
        return torch.optim.AdamW(parameters, lr=3e-4, fused=True, capturable=self._images.is_cuda)


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*(shortcut if stride > 1 else ()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        change = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return torch.relu(change + self.downsample(x))


def _resnet18() -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(1, 64, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    for i, width in enumerate([64, 128, 256, 512], 1):
        layers[f"layer{i}"] = nn.Sequential(
            _Block(max(width // 2, 64), width), _Block(width, width)
        )
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, 10))
    return nn.Sequential(layers)
