"""The Neuron device: encode tiles on the host, and add up their trees on one NeuronCore."""

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from silvic_ray.devices.base import Kernel, Quantity, Values
from silvic_ray.devices.encoder import Encoder, locate_columns
from silvic_ray.devices.neuron import cache, sdk
from silvic_ray.devices.neuron.grouping import Band, Grouping, group_forest, is_minus_zero
from silvic_ray.devices.neuron.tensors import Packer, Tensors
from silvic_ray.errors import DeviceError, RunError
from silvic_ray.model.forest import Forest

QUANTITIES: frozenset[Quantity] = frozenset({"raw_scores"})
TAKES_CUPY = False

# A process has one Neuron runtime, and AWS does not say that it is thread-safe.
_RUNTIME_LOCK = threading.Lock()


def describe() -> str:
    return f"NeuronCore ({sdk.find_compiler().target})"


def check(forest: Forest) -> None:
    group_forest(forest)


def load(forest: Forest) -> "NeuronDevice":
    grouping = group_forest(forest)
    # Compile before taking the core, because the compiler's process also runs the kernel once.
    neff = cache.compiled_kernel(sdk.find_compiler(), grouping.shape.tensors())
    os.environ.update(sdk.runtime_settings())
    nrtpy = import_module("nrtpy")
    with _RUNTIME_LOCK:
        try:
            return NeuronDevice(forest, grouping, nrtpy, nrtpy.NrtpyModel.load_from_neff(str(neff)))
        except RuntimeError as error:
            raise DeviceError(
                f"device neuron could not load the model: {error}; check with neuron-ls that "
                f"the core is free, or delete {neff} to compile the kernel again"
            ) from None


@dataclass(frozen=True)
class _Sum:
    """The tensors on the device for one sum: its first totals, and the trees of each launch."""

    start: Any
    launches: list[dict[str, Any]]


class NeuronDevice:
    """Holds the forest and one tile's buffers in HBM. Each thread has its own planes on the host.

    HBM is the NeuronCore's main memory.
    """

    def __init__(self, forest: Forest, grouping: Grouping, nrtpy: Any, model: Any) -> None:
        self._base, self._shape = forest.base, grouping.shape
        self._nrtpy, self._model = nrtpy, model
        self._encoder = Encoder(grouping.codebook)
        self._local = threading.local()
        forms, packer = grouping.shape.tensors(), Packer(forest, grouping)
        self._shared = self._upload(packer.terms() | {"planes": np.zeros(*forms["planes"])})
        (output,) = model.output_tensors_info
        # Each launch reads the totals that the last one wrote, so two output tensors alternate.
        self._outputs = [self._upload({output: np.zeros(*forms["totals"])}) for _ in range(2)]

        def upload_sum(band: Band, base: NDArray[Any], values: NDArray[Any]) -> _Sum:
            start = self._upload({"totals": np.full(forms["totals"][0], base, np.float32)})
            launches = packer.launches(band, values.astype(np.float32, copy=False))
            return _Sum(start["totals"], list(map(self._upload, launches)))

        self._bands = []
        for band in grouping.bands:
            # The kernel does not keep the sign of a zero, so a base of -0.0 is made 0.0. The true
            # sum is -0.0 only if every addend is. Where that is possible, a second sum counts the
            # addends that are not -0.0, and a count of 0 restores the sign.
            scores, sign_counts = upload_sum(band, band.base + np.float32(0), band.values), None
            if band.may_be_minus_zero:
                sign_counts = upload_sum(
                    band, ~is_minus_zero(band.base), ~is_minus_zero(band.values)
                )
            self._bands.append((band.outputs, scores, sign_counts))

    def _upload(self, tensors: Tensors) -> dict[str, Any]:
        from_numpy = self._nrtpy.NrtpyTensor.from_numpy
        return {name: from_numpy(array, name=name) for name, array in tensors.items()}

    def raw_scores(self, values: Values) -> NDArray[np.float32]:
        columns, tile_rows = locate_columns(values), self._shape.rows
        scores = np.tile(self._base, (len(values[0]), 1))
        if not hasattr(self._local, "planes"):
            # In a partial tile, the spare rows keep earlier codes. Their scores are discarded.
            self._local.planes = np.zeros(*self._shape.tensors()["planes"])
        planes = self._local.planes
        for start in range(0, len(scores), tile_rows):
            tile = scores[start : start + tile_rows]
            self._encoder.encode(columns, start, len(tile), planes.reshape(-1, tile_rows))
            with _RUNTIME_LOCK:
                try:
                    self._score_tile(planes, tile)
                except RuntimeError as error:
                    raise RunError(
                        f"device neuron failed while scoring: {error}; "
                        "try again, on another machine if it recurs"
                    ) from None
        return scores

    def kernels(self) -> Mapping[str, Kernel]:
        return {"add_trees": self.raw_scores}

    def _score_tile(self, planes: NDArray[np.uint8], tile: NDArray[np.float32]) -> None:
        self._shared["planes"].write_from_numpy(planes)
        for outputs, scores, sign_counts in self._bands:
            band = tile[:, outputs]
            used = np.s_[: len(band), : band.shape[1]]
            band[:] = self._add_up(scores)[used]
            if sign_counts and not band.all():
                band[self._add_up(sign_counts)[used] == 0] = -0.0

    def _add_up(self, trees: _Sum) -> NDArray[np.float32]:
        """Run one sum's launches on the tile that was last uploaded. Gives (tile rows, lanes)."""
        totals = trees.start
        for index, launch in enumerate(trees.launches):
            outputs = self._outputs[index % 2]
            self._model(inputs=self._shared | launch | {"totals": totals}, outputs=outputs)
            (totals,) = outputs.values()
        by_partition: NDArray[np.float32] = totals.numpy()
        return by_partition.swapaxes(0, 1).reshape(self._shape.rows, self._shape.lanes)
