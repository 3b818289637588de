"""What the commit needs of a store, and whole jobs, on each object store."""

import pytest

from silvic_ray import InputError, RunError
from silvic_ray.sources.listing import list_inputs
from silvic_ray.storage import Location, version_of
from silvic_ray.storage.confirmed import remove_all
from tests.commandline import command
from tests.nights import Night

every_store = pytest.mark.parametrize("folder", ["s3", "gcs", "azure", "azurite"], indirect=True)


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


@every_store
def test_only_the_first_create_counts(folder):
    for data in (b"first", b"second"):
        (folder / "1").create(data)
    assert (folder / "1").read() == b"first"


@every_store
def test_a_copy_whose_source_is_gone_changes_nothing(folder):
    (folder / "old").write(b"old")
    for target in ("old", "new"):
        with pytest.raises(FileNotFoundError):
            (folder / "gone").copy_to(folder / target)
    assert (list(folder.files()), (folder / "old").read()) == (["old"], b"old")


@every_store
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


@every_store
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


@every_store
def test_folders_and_globs_give_what_a_disk_gives(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("silvic_ray.storage.stores.objects._PAGE_ENTRIES", 2)
    names = ["a.csv", "a #1.txt", "[1].tsv", "day=1/b.csv", "day=2/x/c.csv", "day=30/d.csv", "_a"]
    patterns = [
        "",
        "a.csv",
        "[1].tsv",
        "*",
        "**",
        "*.csv",
        "a*",
        "day=?",
        "?.csv",
        "a #1.txt",
        "day=2/**",
        "*/x/c.csv",
    ]
    patterns += ["*/*.csv", "**/[bc].csv", "day=*/**/*.csv", "day=[12]/*"]
    found = []
    for root in (folder / "in", Location.parse(tmp_path / "in")):
        for name in names:
            (root / name).write(b"x")
        root.at(f"{root.path}2/a.csv").write(b"x")
        listings = {p: list_inputs(Location.parse(f"{root}/{p}")) for p in patterns}
        found.append({p: [f.uri.removeprefix(str(root)) for f in fs] for p, fs in listings.items()})
    assert found[0] == found[1]


@every_store
@pytest.mark.parametrize("place", ["input", "output"])
def test_a_missing_bucket_is_named(folder, place):
    night, bucket = Night(str(folder), files=1), folder.path.partition("/")[0]
    with pytest.raises(InputError, match="there is no bucket 'absent'") as refusal:
        night.run(**{place: str(folder).replace(bucket, "absent") + "/x"})
    assert not refusal.value.retryable


@pytest.mark.parametrize(("store", "protocol"), [("gcs", "gcs"), ("azure", "az")])
def test_a_recorded_uri_is_opened_with_the_options_of_the_given_one(request, store, protocol):
    request.getfixturevalue(store)
    storage = {protocol: {"version_aware": True}}
    recorded = str(Location.parse(f"{protocol}://box/in", storage))
    assert not recorded.startswith(protocol)
    assert Location.parse(recorded, storage).store.fs.version_aware
