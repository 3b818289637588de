"""The output `score`, computed on a GPU. A Predictor uses it when its input is a CuPy array."""

from typing import Any

from silvic_ray.arrays import on_device_of, on_host
from silvic_ray.scoring.outputs.scores import Score


class GpuScore(Score):
    """Applies the link on the GPU, with no transforms. A calibrated link runs on the host instead.

    Its reference is the host's link, which shares no code with the GPU's.
    """

    def compute(self, quantity: Any) -> Any:
        if self.link.calibration:
            return on_device_of(quantity, super().compute(on_host(quantity)))
        # Imported here, so that a Predictor on another device does not pay for it.
        from silvic_ray.devices.cuda.link import linked

        return linked(self.link, quantity, self.width)

    def reference(self, quantity: Any) -> Any:
        return super().compute(quantity)
