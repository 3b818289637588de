import pytest

from tests.tables.lakes import Delta, Iceberg


@pytest.fixture(params=[Delta, Iceberg], ids=["delta", "iceberg"])
def lake(request, tmp_path):
    return request.param(tmp_path, tmp_path)


@pytest.fixture(params=["disk", "s3"])
def any_lake(request, lake, tmp_path):
    if request.param == "disk":
        return lake
    s3 = request.getfixturevalue("s3")
    return type(lake)(tmp_path, s3.bucket(), s3.url)
