"""`--precision library` in whole jobs: written, verified, audited and kept apart from float32."""

import lightgbm
import numpy as np
import pyarrow as pa
import pytest

from silvic_ray import InputError, Predictor, WrongScoreError, devices
from silvic_ray.devices.cpu import CpuDevice
from silvic_ray.errors import DeviceError
from tests.commandline import command
from tests.nights import MODEL, Night

OPTIONS = {"outputs": "raw_score,score,class", "precision": "library"}


def test_a_job_has_the_librarys_bits_or_its_device_refuses(tmp_path, capsys, device):
    night = Night(tmp_path, files=2, rows=150)
    if "float64_scores" not in devices.backend(device).QUANTITIES:
        with pytest.raises(DeviceError, match="cannot add in float64"):
            night.run(device=device, **OPTIONS)
        with pytest.raises(DeviceError, match="cannot add in float64"):
            Predictor(MODEL, device, precision="library")
        return
    night.run(device=device, **OPTIONS)
    booster, got = lightgbm.Booster(model_file=MODEL), night.read()
    rows = pa.concat_tables(night.tables.values()).drop_columns("id").to_pandas()
    want = booster.predict(rows, raw_score=True)
    np.testing.assert_array_equal(got["raw_score"].to_numpy(), want, strict=True)
    np.testing.assert_array_max_ulp(got["score"].to_numpy(), booster.predict(rows), 4)
    assert command(capsys, "verify", night.output)[0] == 0


def test_one_wrong_bit_in_float64_fails_the_job(night, monkeypatch):
    def nudged(self, values, right=CpuDevice.float64_scores):
        scores = right(self, values)
        # The self-test's calls, of 7 and 1101 rows, stay right, so only the verifier can notice.
        return np.nextafter(scores, np.inf) if len(scores) not in (7, 1101) else scores

    monkeypatch.setattr(CpuDevice, "float64_scores", nudged)
    with pytest.raises(WrongScoreError, match=r"row \d+, on device cpu .* \(0x\w{16}\)"):
        night.run(**OPTIONS)
    night.assert_nothing_published()


def test_the_two_precisions_are_different_results(night):
    night.run()
    with pytest.raises(InputError, match="--overwrite"):
        night.run(precision="library")
    night.run(precision="library", overwrite=True)
    assert night.read()["score"].type == pa.float64()
