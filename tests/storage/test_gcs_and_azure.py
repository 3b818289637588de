"""What the commit needs of a store, and whole jobs, on GCS and on Azure."""

import pytest

from silvic_ray import RunError
from silvic_ray.storage import Location, version_of
from silvic_ray.storage.confirmed import remove_all
from tests.commandline import command
from tests.nights import Night


def test_a_conditional_delete_spares_a_replaced_file(folder):
    file = folder / "_SUCCESS"
    file.write(b"same")
    listed = folder.files()["_SUCCESS"]
    file.write(b"same")
    file.remove_if_unchanged(listed)
    assert file.read() == b"same"
    file.remove_if_unchanged(folder.files()["_SUCCESS"])
    assert folder.files() == {}
    file.remove_if_unchanged(listed)


def test_only_the_first_create_counts(folder):
    for data in (b"first", b"second"):
        (folder / "1").create(data)
    assert (folder / "1").read() == b"first"


def test_a_copy_whose_source_is_gone_changes_nothing(folder):
    (folder / "old").write(b"old")
    for target in ("old", "new"):
        with pytest.raises(FileNotFoundError):
            (folder / "gone").copy_to(folder / target)
    assert (list(folder.files()), (folder / "old").read()) == (["old"], b"old")


def test_a_listing_is_fresh_and_agrees_with_open_files(folder):
    out = folder / "out"
    other = Location.parse(str(out), {str(out).partition(":")[0]: {"skip_instance_cache": True}})
    (folder / "out2/a").write(b"a")
    assert out.files() == {}
    for name, data in [("a", b"one"), ("a", b"two"), ("below/empty", b"")]:
        (other / name).write(data)
        with (out / name).open() as (file, version):
            assert (file.read(), version) == (data, version_of(out.files()[name]))
        assert (out / name).read() == data
    assert list(out.files()) == ["a", "below/empty"]
    remove_all(out, ["a", "below/empty", "gone"])
    assert list(folder.files()) == ["out2/a"]


def test_a_job_is_resumed_verified_replaced_and_used_as_a_baseline(folder, capsys, monkeypatch):
    def fail(*_):
        raise RunError("stopped")

    night = Night(str(folder), files=2)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="stopped"):
        patch.setattr("silvic_ray.sinks.folder.commit.FolderSink._check_listing", fail)
        night.run()
    assert night.run()["inputs"]["shards_reused"] == 2
    night.assert_exact()
    assert command(capsys, "verify", night.output)[0] == 0
    report = night.run(output=f"{night.output}2", baseline=str(night.output))
    assert str(night.output) in report["drift"].values()
    night.run(iterations=2, overwrite=True)
    night.assert_exact(iterations=2)
    assert not [name for name in night.names() if name.startswith("_staging")]


@pytest.mark.parametrize(("store", "protocol"), [("gcs", "gcs"), ("azure", "az")])
def test_a_recorded_uri_is_opened_with_the_options_of_the_given_one(request, store, protocol):
    request.getfixturevalue(store)
    storage = {protocol: {"version_aware": True}}
    recorded = str(Location.parse(f"{protocol}://box/in", storage))
    assert not recorded.startswith(protocol)
    assert Location.parse(recorded, storage).store.fs.version_aware
