"""AWQ's activation scales, which are folded into an ungated MLP's down projection and so must divide its input."""

import torch
from torch import Tensor, nn

from shoal_shard.checkpoint import Checkpoint
from shoal_shard.split import Piece

_ACTIVATION_NAMES = "act", "act_fn", "activation_fn", "gelu_impl"


class ScaledActivation(nn.Module):
    def __init__(self, activation: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.activation, self.scales = activation, scales

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x) / self.scales


def list_scale_names(model: nn.Module) -> list[str]:
    """The tensor names under which an AWQ checkpoint may hold scales for `model`."""
    return [f"{name}.scales" for name, _ in model.named_modules() if name.rpartition(".")[2] in _ACTIVATION_NAMES]


def apply_activation_scales(model: nn.Module, checkpoint: Checkpoint, device: torch.device) -> None:
    for name in filter(checkpoint.__contains__, list_scale_names(model)):
        scales = checkpoint.read(name, checkpoint.shape(name), ()).to(device, torch.float32, copy=True).flatten()
        module_name = name.removesuffix(".scales")
        model.set_submodule(module_name, ScaledActivation(model.get_submodule(module_name), scales))


def shard_activation_scales(model: nn.Module, column_parallel: list[Piece]) -> None:
    """Keeps the scales of this rank's outputs of the column-parallel matrix in the same MLP, if it has one."""
    piece_by_parent = {piece.module.rpartition(".")[0]: piece for piece in column_parallel}
    for name, module in model.named_modules():
        if isinstance(module, ScaledActivation) and (piece := piece_by_parent.get(name.rpartition(".")[0])):
            module.scales = module.scales[piece.rows]
