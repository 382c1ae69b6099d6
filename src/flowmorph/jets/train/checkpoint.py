"""The state of an unfinished training, in the container format of a model file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor

from flowmorph.errors import StorageError
from flowmorph.modelfile import file
from flowmorph.nn.loop import Progress

TASK = "a checkpoint of jet training"


@dataclass(frozen=True)
class Checkpoint:
    """The `nn.loop.CheckpointFile` of one training.

    Attributes:
        path: The file's path.
        fingerprint: A digest of the training jets and the settings.
    """

    path: Path
    fingerprint: str

    def save(self, progress: Progress, tensors: Mapping[str, Tensor]) -> None:
        """Write `progress` and `tensors`."""
        arrays = {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in tensors.items()}
        file.write_model_file(self.path, TASK, {"fingerprint": self.fingerprint, "progress": asdict(progress)}, arrays)

    def restore(self, tensors: Mapping[str, Tensor]) -> Progress:
        """Load the file, if it exists.

        Args:
            tensors: Overwritten in place with the stored values.

        Returns:
            The stored progress, or `Progress()` if there is no file.

        Raises:
            StorageError: If the file has another fingerprint or other tensors.
        """
        if not self.path.exists():
            return Progress()
        header, arrays, *_ = file.read_model_file(self.path, TASK)
        if header.get("fingerprint") != self.fingerprint or arrays.keys() != tensors.keys():
            raise StorageError(
                f"{self.path} is from an unfinished training with other jets or settings. "
                "Repeat that command to finish it, or delete the file to start again."
            )
        for name, tensor in tensors.items():
            tensor.detach().copy_(torch.tensor(arrays[name]))
        return Progress(**header["progress"])
