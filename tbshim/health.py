"""Measures GPU memory and the norms of parameters, without waiting for a device.

Pass the results to `SummaryWriter.log`, as in `writer.log(health.gpu_stats(), step)`.
"""

from collections.abc import Iterable, Mapping

import torch

__all__ = ["ParameterHealth", "gpu_stats"]


def gpu_stats(device: torch.device | int | str | None = None) -> dict[str, float]:
    """Return torch's allocated, reserved and peak GPU memory in GB (10^9 bytes).

    `device` is the current one by default. The result is empty until the script uses CUDA.
    """
    if not torch.cuda.is_initialized():  # asking would create a CUDA context
        return {}
    return {
        "gpu/allocated_gb": torch.cuda.memory_allocated(device) / 1e9,
        "gpu/reserved_gb": torch.cuda.memory_reserved(device) / 1e9,
        "gpu/peak_gb": torch.cuda.max_memory_allocated(device) / 1e9,
    }


class ParameterHealth:
    """Measures the norm of groups of parameters, and their drift since this object was made.

    `groups` maps a name to a module or to tensors, as in `{"head": model.head}`.
    Drift needs a copy of the parameters on their device; `drift=False` saves that memory.
    Only this rank's part of a sharded parameter is measured.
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
        """Return `health/NAME/norm` and `health/NAME/drift` of each group, as tensors.

        Drift is |now - initial| / |initial|, or |now - initial| for a group that began at zero.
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
    """Return this rank's shard. A DTensor's norm is a collective, which needs all ranks."""
    detached = parameter.detach()
    return detached.to_local() if hasattr(detached, "to_local") else detached


def _norm(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """Return the L2 norm of all elements, in float32 or better."""
    norms = [
        torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
        for tensor in tensors
    ]
    total: torch.Tensor = torch.stack([norm.to(norms[0].device) for norm in norms]).norm()
    return total
