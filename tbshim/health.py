"""Measurements for `SummaryWriter.log`. None of them waits for a device."""

from collections.abc import Iterable, Mapping

import torch

__all__ = ["ParameterHealth", "gpu_stats"]


def gpu_stats(device: torch.device | int | str | None = None) -> dict[str, float]:
    """Torch's allocated, reserved and peak memory in GB (10^9 bytes); empty without CUDA."""
    if not torch.cuda.is_initialized():  # asking would create a CUDA context
        return {}
    return {
        "gpu/allocated_gb": torch.cuda.memory_allocated(device) / 1e9,
        "gpu/reserved_gb": torch.cuda.memory_reserved(device) / 1e9,
        "gpu/peak_gb": torch.cuda.max_memory_allocated(device) / 1e9,
    }


class ParameterHealth:
    """The norm of each named group of parameters, and its drift from its values at construction.

    Drift needs a copy of the parameters on their device; `drift=False` saves that memory. Of a
    sharded parameter, only this rank's part is measured.
    """

    def __init__(
        self, groups: Mapping[str, torch.nn.Module | Iterable[torch.Tensor]], drift: bool = True
    ) -> None:
        self._groups = {name: _parameters(name, group) for name, group in groups.items()}
        self._initial = {
            name: [_local(parameter).clone() for parameter in group]
            for name, group in self._groups.items()
            if drift
        }
        self._initial_norm = {name: _norm(group) for name, group in self._initial.items()}

    def stats(self) -> dict[str, torch.Tensor]:
        """`health/NAME/norm`, and `health/NAME/drift`: |now - initial| / |initial|.

        For a group that began at zero, drift is the plain distance.
        """
        values = {}
        for name, group in self._groups.items():
            values[f"health/{name}/norm"] = _norm(map(_local, group))
            if name in self._initial:
                pairs = zip(map(_local, group), self._initial[name], strict=True)
                distance = _norm(now - initial.to(now.device) for now, initial in pairs)
                scale = self._initial_norm[name].to(distance.device)
                values[f"health/{name}/drift"] = torch.where(scale > 0, distance / scale, distance)
        return values


def _parameters(name: str, group: torch.nn.Module | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    if isinstance(group, torch.nn.Module):
        group = group.parameters()
    elif isinstance(group, torch.Tensor):
        group = [group]
    parameters = list(group)
    if not parameters:
        raise ValueError(f"group {name!r} has no parameters")
    return parameters


def _local(parameter: torch.Tensor) -> torch.Tensor:
    """A DTensor's own norm is a collective, which one rank must not call alone."""
    detached = parameter.detach()
    if hasattr(detached, "to_local"):
        detached = detached.to_local()
    return detached


def _norm(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    norms = [
        torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
        for tensor in tensors
    ]
    total: torch.Tensor = torch.stack([norm.to(norms[0].device) for norm in norms]).norm()
    return total
