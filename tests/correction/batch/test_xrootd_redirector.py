"""An xrootd redirector with two data servers, and a server that replies with errors."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support.helpers import read_tree
from support.xrootd_servers import run_redirector, run_server

import flowmorph
from flowmorph import FlowmorphError
from flowmorph.demo import write_toy_nanoaod
from flowmorph.io import atomic_upload, locations

pytestmark = [pytest.mark.root, pytest.mark.slow]

apply = partial(flowmorph.apply, progress=False, is_data=False)


@pytest.fixture(scope="module")
def storage():
    """Has the inputs `/in/0.root` and `/in/1.root`, one on each server."""
    with run_redirector() as storage:
        for index, directory in enumerate(storage.directories):
            (directory / "in").mkdir()
            write_toy_nanoaod(directory / f"in/{index}.root", 20, data=False, seed=index)
        yield storage


def list_files(storage, directory):
    paths = [path for root in storage.directories for path in root.glob(f"{directory}/*")]
    return sorted(paths, key=lambda path: path.name)


@pytest.mark.parametrize("query", ["", "?authz=secret"])
def test_glob_lists_all_servers(storage, query):
    expected = [f"{storage.url}/in/{index}.root{query}" for index in range(2)]
    assert locations.expand_patterns([f"{storage.url}/i*/*.root{query}"]) == expected


def test_reruns_leave_one_manifest_and_one_copy_of_each_output(model, storage):
    output_url = f"{storage.url}/out?authz=secret"
    for index in range(2):
        apply(model, f"{storage.url}/in/{index}.root", output_url)
    for status in ("written", "skipped"):
        manifest = apply(model, f"{storage.url}/in/*.root", output_url, variations=True)
        assert [outcome.status for _, outcome in manifest.files] == [status] * 2
    files = list_files(storage, "out")
    assert [path.name for path in files] == ["0.root", "1.root", "manifest.json"]
    assert all("Photon_r9_corrUp" in read_tree(path).fields for path in files[:2])
    assert sorted(json.loads(files[2].read_text())["files"]) == ["0.root", "1.root"]
    assert not any(b"secret" in path.read_bytes() for path in files)


def test_manifests_on_both_servers_are_merged(model, storage):
    for index, root in enumerate(storage.directories):
        (root / "split").mkdir()
        shutil.chown(root / "split", root.owner())
        entries = {f"old_{index}.root": {"input": f"/in/old_{index}.root"}}
        (root / "split/manifest.json").write_text(json.dumps({"flowmorph_manifest": 1, "files": entries}))
    apply(model, f"{storage.url}/in/0.root", f"{storage.url}/split")
    for root in storage.directories:
        entries = json.loads((root / "split/manifest.json").read_text())["files"]
        assert sorted(name.rpartition("/")[2] for name in entries) == ["0.root", "old_0.root", "old_1.root"]


def test_lock_excludes_jobs_on_other_servers(storage):
    def hold_lock(_):
        with atomic_upload.lock_location(f"{storage.url}/locked/manifest.json"):
            start = time.monotonic()
            time.sleep(1)
            return start, time.monotonic()

    with ThreadPoolExecutor(2) as pool:
        first, second = sorted(pool.map(hold_lock, range(2)))
    assert first[1] <= second[0]
    assert list_files(storage, "locked") == []


def test_error_reply_to_stat_is_not_read_as_absent(model, tmp_path):
    write_toy_nanoaod(tmp_path / "a.root", 20, data=False, seed=0)
    with run_server() as server:
        (root,) = server.directories
        apply(model, tmp_path / "a.root", f"{server.url}/out")
        (root / "out").chmod(0)
        try:
            for action in (locations.get_file_type, lambda _: apply(model, tmp_path / "a.root", f"{server.url}/out")):
                with pytest.raises(FlowmorphError, match=r"cannot reach .*permission denied"):
                    action(f"{server.url}/out/a.root")
        finally:
            (root / "out").chmod(0o755)
        assert locations.get_file_type(f"{server.url}/out/b.root") is None


def test_offline_server_is_an_error(storage):
    """This test must be the last to use `storage`."""
    locations.get_file_type(f"{storage.url}/in")
    storage.processes[0].kill()
    storage.processes[0].wait()
    time.sleep(1)  # for its cmsd to report to the redirector
    with pytest.raises(FlowmorphError, match="is offline"):
        locations.expand_patterns([f"{storage.url}/in/*.root"])
