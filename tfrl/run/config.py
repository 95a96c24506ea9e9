"""Where a job's arithmetic runs. A run folder remembers none of this."""

import dataclasses
from typing import Any

from tfrl.errors import InputError
from tfrl.settings import Settings, setting

CPU = -1  # As a GPU's number.


def gpu_setting() -> Any:
    return setting(0, "Which of the visible GPUs to use, if any; -1 takes the CPU.", at_least=CPU)


@dataclasses.dataclass(frozen=True)
class Placement(Settings):
    gpu_num: int = gpu_setting()
    strategy: str = setting(
        "none",
        "Share each batch among this machine's visible GPUs, or those of TF_CONFIG's workers.",
        choices=("none", "mirrored", "multi_worker"),
    )
    insecure: bool = setting(
        False, "Allow --strategy=multi_worker, whose port runs the code of anyone who reaches it."
    )
    cpu_devices: int = setting(
        1, "Split the CPU into this many devices, to try --strategy without GPUs.", at_least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cpu_devices > 1 and self.strategy == "none":
            raise InputError("--cpu_devices needs --strategy. Add that, or leave this out.")
        if self.gpu_num > 0 and self.strategy != "none":
            raise InputError(
                "--strategy takes every visible GPU. Choose them with CUDA_VISIBLE_DEVICES instead"
                " of --gpu_num."
            )
