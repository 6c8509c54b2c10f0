"""The published peaks of GPUs, and the roof that a GPU's samples are held against."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from moneq.common.errors import Error

PIPES = ("fp16", "fp32", "fp64", "tensor")
PEAKS = (*PIPES, "dram")
# How much of an FP64 operation one of each precision is worth.
_FP64_WEIGHTS = {"fp16": 0.25, "tf32": 0.5, "fp32": 0.5, "fp64": 1.0}
TENSOR_PRECISIONS = ("fp64", "tf32", "fp16")
_ASSUMED_GPU = "a100-40"
TERA = 1e12


class GpuPeaks(NamedTuple):
    """A product's dense TFLOP/s at the boost clock, and its TB/s."""

    product: str  # Matches the name that the driver gives it.
    fp16: float
    fp32: float
    fp64: float
    tensor: Mapping[str, float]  # By precision. The first is the default.
    dram: float


_A100 = {"fp64": 19.5, "tf32": 156, "fp16": 312}
_H100 = {"fp64": 66.9, "tf32": 494.7, "fp16": 989.4}
_H100_PCIE = {"fp64": 51, "tf32": 378, "fp16": 756}
_H200 = {"fp64": 67, "tf32": 494.5, "fp16": 989}
GPUS = {
    "v100": GpuPeaks(r"V100.SXM", 31.3, 15.7, 7.8, {"fp16": 125}, 0.9),
    "v100-pcie": GpuPeaks(r"V100.PCIE", 28.3, 14.1, 7.1, {"fp16": 112}, 0.9),
    "a100-40": GpuPeaks(r"A100\b.*40GB", 78, 19.5, 9.7, _A100, 1.555),
    "a100-80": GpuPeaks(r"A100.SXM.*80GB", 78, 19.5, 9.7, _A100, 2.039),
    "a100-80-pcie": GpuPeaks(r"A100.(80GB.PCIE|PCIE.80GB)", 78, 19.5, 9.7, _A100, 1.94),
    "h100": GpuPeaks(r"H100.(80GB.HBM3|SXM)", 133.8, 66.9, 33.5, _H100, 3.35),
    "h100-pcie": GpuPeaks(r"H100.PCIE", 102.4, 51.2, 25.6, _H100_PCIE, 2.0),
    "h200": GpuPeaks(r"H200\b(?!.NVL)", 133.8, 67, 33.5, _H200, 4.8),
    "gh200": GpuPeaks(r"GH200\b(?!.*(144G|HBM3E))", 133.8, 67, 33.5, _H200, 4.0),
    "gh200-144": GpuPeaks(r"GH200\b.*(144G|HBM3E)", 133.8, 67, 33.5, _H200, 4.8),
}


class GpuChoice(NamedTuple):
    """What the user says of the GPU."""

    gpu: str | None = None  # A key of `GPUS`.
    peaks: Mapping[str, float] | None = None  # By `PEAKS`, in the table's units.
    tensor: str | None = None


class Roof(NamedTuple):
    name: str
    peaks: tuple[float, ...]  # By `PEAKS`, in FLOP/s and B/s.
    tensor: str  # The precision that tensor work is taken to have.
    is_assumed: bool = False

    @property
    def fp64_weights(self) -> list[float]:
        return [_FP64_WEIGHTS[self.tensor if pipe == "tensor" else pipe] for pipe in PIPES]

    def peak(self, measure: str) -> float:
        return self.peaks[PEAKS.index("fp64" if measure == "pseudo64" else measure)]

    def balance(self, measure: str) -> float:
        """Returns the intensity below which memory is the limit."""
        return self.peak(measure) / self.peak("dram")


def gpu_named(text: str) -> str | None:
    """Returns the key in `GPUS` that a key or a product's name stands for."""
    if (key := text.strip().lower()) in GPUS:
        return key
    matches = (key for key, gpu in GPUS.items() if re.search(rf"\b{gpu.product}", text, re.I))
    return next(matches, None)


def roof_for(model: str, choice: GpuChoice) -> Roof:
    """Returns a GPU's roof. `model` is the product's name that was recorded, if any."""
    own, key = dict(choice.peaks or {}), choice.gpu or gpu_named(model)
    if len(own) == len(PEAKS):
        return Roof("own peaks", tuple(own[p] * TERA for p in PEAKS), choice.tensor or "fp64")
    if not key and own:
        lacking = ", ".join(peak for peak in PEAKS if peak not in own)
        raise Error(f"its GPU's peaks are not known. Add {lacking} to --peaks, or give --gpu.")
    if not key and model:
        raise Error(
            f'its GPU, "{model}", is not in the table. Give --gpu, or its TFLOP/s and TB/s as '
            "in --peaks fp16=78,fp32=19.5,fp64=9.7,tensor=19.5,dram=1.555."
        )
    name = key or _ASSUMED_GPU
    gpu = GPUS[name]
    tensor = choice.tensor or next(iter(gpu.tensor))
    if tensor not in gpu.tensor and "tensor" not in own:
        raise Error(f"the tensor cores of a {name} have no {tensor}. Leave out --tensor.")
    peaks = {**gpu._asdict(), "tensor": gpu.tensor.get(tensor), **own}
    if own:
        name += " with own peaks"
    return Roof(name, tuple(peaks[p] * TERA for p in PEAKS), tensor, is_assumed=not key)
