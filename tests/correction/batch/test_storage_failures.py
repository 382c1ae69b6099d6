"""Outputs and manifests under storage errors, concurrent jobs, and URLs with queries."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support.helpers import arrays_equal, read_tree
from support.root_programs import run_root

import flowmorph
from flowmorph import FilesFailed, FlowmorphError
from flowmorph.correction.batch import worker
from flowmorph.demo import write_toy_nanoaod
from flowmorph.io import atomic_upload, locations
from flowmorph.io.chunk_files import write_chunk

apply = partial(flowmorph.apply, progress=False, is_data=False)
OUTPUT_URL = "faulty://out"


class FaultyFileSystem(MemoryFileSystem):
    """Calls `faults[operation](path)` before each operation."""

    protocol = "faulty"
    faults = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.replace("faulty://", "memory://"))

    def inject_fault(self, operation, path):
        if operation in self.faults:
            self.faults[operation](path)

    def mv(self, source, target, **_):
        self.inject_fault("mv", target)
        fsspec.filesystem("memory").mv(source, target)

    def info(self, path, **options):
        self.inject_fault("info", path)
        return super().info(path, **options)

    def ls(self, path, **options):
        self.inject_fault("ls", path)
        return super().ls(path, **options)

    def rm_file(self, path):
        self.inject_fault("rm", path)
        super().rm_file(path)

    def _open(self, path, mode="rb", **options):
        self.inject_fault(mode, path)
        return super()._open(path, mode, **options)


@pytest.fixture
def faults(monkeypatch):
    fsspec.register_implementation("faulty", FaultyFileSystem, clobber=True)
    monkeypatch.setattr(FaultyFileSystem, "faults", {})
    yield FaultyFileSystem.faults
    MemoryFileSystem.store.clear()


@pytest.fixture
def inputs(tmp_path):
    (tmp_path / "in").mkdir()
    paths = [tmp_path / "in" / name for name in ("a.root", "b.root")]
    for seed, path in enumerate(paths):
        write_toy_nanoaod(path, 20 + seed, data=False, seed=seed)
    return paths


def make_fault(suffix, error):
    def raise_error(path):
        if path.endswith(suffix):
            raise error

    return raise_error


def break_uploads(monkeypatch, name):
    """Make each upload to the final `name` fail after 100 bytes."""
    copy = shutil.copyfileobj

    def copy_partly(source, target, *_):
        if not getattr(target, "path", "").endswith(f"/{name}"):
            return copy(source, target)
        target.write(source.read(100))
        raise ConnectionError("connection reset")

    monkeypatch.setattr(shutil, "copyfileobj", copy_partly)


def read_store():
    return {path: file.getvalue() for path, file in MemoryFileSystem.store.items()}


def read_manifest():
    return json.loads(read_store()["/out/manifest.json"])["files"]


def get_statuses(manifest):
    return [outcome.status for _, outcome in manifest.files]


@pytest.mark.parametrize(
    ("error", "message"),
    [(OSError("timeout"), "timeout"), (NotImplementedError(), "cannot rename"), (FileExistsError(), "cannot rename")],
)
def test_old_output_survives_failed_rename_and_upload(model, inputs, faults, monkeypatch, error, message):
    apply(model, inputs[0], OUTPUT_URL)
    before = read_store()
    faults["mv"] = make_fault("a.root", error)
    break_uploads(monkeypatch, "a.root")
    with pytest.raises(FilesFailed, match=message):
        apply(model, inputs[0], OUTPUT_URL, variations=True)
    assert read_store().keys() == before.keys()
    assert read_store()["/out/a.root"] == before["/out/a.root"]
    assert read_manifest()["a.root"]["status"] == "written"


def test_output_survives_if_rename_succeeds_but_reports_failure(model, inputs, faults, monkeypatch):
    rename = locations.rename_file

    def rename_and_time_out(source, target):
        rename(source, target)
        make_fault("a.root", TimeoutError())(target)

    monkeypatch.setattr(locations, "rename_file", rename_and_time_out)
    (output,) = apply(model, inputs[0], OUTPUT_URL).outputs
    assert "Photon_r9_corr" in read_tree(output).fields


@pytest.mark.parametrize("storage_discards_file", [False, True])
def test_manifest_entries_survive_failed_upload_in_place(model, inputs, faults, monkeypatch, storage_discards_file):
    faults["mv"] = make_fault("", NotImplementedError())
    apply(model, inputs[0], OUTPUT_URL)
    with monkeypatch.context() as patch:
        break_uploads(patch, "manifest.json")
        with pytest.raises(FlowmorphError, match="connection reset"):
            apply(model, inputs[1], OUTPUT_URL)
    if storage_discards_file:
        del MemoryFileSystem.store["/out/manifest.json"]
    apply(model, inputs[1], OUTPUT_URL)
    assert sorted(read_manifest()) == ["a.root", "b.root"]
    assert sorted(read_store()) == ["/out/a.root", "/out/b.root", "/out/manifest.json"]


@pytest.mark.parametrize("name", ["a.root", "manifest.json"])
@pytest.mark.parametrize("operation", ["info", "rb"])
def test_storage_error_is_not_read_as_absent(model, inputs, faults, operation, name):
    apply(model, inputs, OUTPUT_URL, variations=True)
    before = read_store()
    faults[operation] = make_fault(name, OSError("server overloaded"))
    with pytest.raises(FlowmorphError, match="server overloaded"):
        apply(model, inputs[0], OUTPUT_URL)
    assert read_store() == before


def test_read_error_during_write_does_not_skip_overwrite_check(model, inputs, faults, monkeypatch):
    apply(model, inputs[0], OUTPUT_URL, variations=True)
    before = read_store()["/out/a.root"]
    write = worker.write_corrected_file

    def fail_reads_and_write(*arguments, **options):
        faults["rb"] = make_fault("/a.root", OSError("server overloaded"))
        return write(*arguments, **options)

    monkeypatch.setattr(worker, "write_corrected_file", fail_reads_and_write)
    with pytest.raises(FilesFailed, match="server overloaded"):
        apply(model, inputs[0], OUTPUT_URL)
    assert read_store()["/out/a.root"] == before
    assert read_manifest()["a.root"]["status"] == "written"


def test_glob_raises_if_a_directory_cannot_be_listed(faults):
    fsspec.filesystem("memory").pipe({"/in/dy/a.root": b"", "/in/tt/b.root": b"", "/in/tt/.hidden.root": b""})
    assert locations.expand_patterns(["faulty://in/**/*.root"]) == ["faulty://in/dy/a.root", "faulty://in/tt/b.root"]
    faults["ls"] = make_fault("tt", OSError("server overloaded"))
    with pytest.raises(FlowmorphError, match="cannot list faulty://in/tt: server overloaded"):
        locations.expand_patterns(["faulty://in/**/*.root"])


def test_local_error_is_not_read_as_absent(inputs, tmp_path):
    (tmp_path / "in" / "parent").symlink_to(tmp_path)
    assert locations.expand_patterns([tmp_path / "**" / "*.root"]) == [str(path) for path in inputs]
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    with pytest.raises(FlowmorphError, match=r"cannot reach .*loop"):
        locations.expand_patterns([tmp_path / "*" / "*.root"])


def test_lock_raises_if_stale_lock_cannot_be_deleted(faults, monkeypatch):
    monkeypatch.setattr(atomic_upload, "LOCK_TIMEOUT_SECONDS", 0.05)
    fsspec.filesystem("memory").pipe("/out/.manifest.json.0123abcd.lock", b"")
    faults["rm"] = make_fault("0123abcd.lock", PermissionError("not the owner"))
    with (
        pytest.raises(FlowmorphError, match="not the owner"),
        atomic_upload.lock_location(f"{OUTPUT_URL}/manifest.json"),
    ):
        pytest.fail("the lock was acquired")


def test_lock_raises_if_listing_is_incomplete(faults, monkeypatch):
    monkeypatch.setattr(FaultyFileSystem, "ls", lambda *_, **__: [])
    with pytest.raises(FlowmorphError, match="cannot lock"), atomic_upload.lock_location(f"{OUTPUT_URL}/manifest.json"):
        pytest.fail("the lock was acquired")


@pytest.mark.parametrize("other_job_fails", [False, True])
def test_job_finishes_if_another_deletes_its_partial_file(model, inputs, tmp_path, monkeypatch, other_job_fails):
    output_directory = tmp_path / "out"
    write = worker.write_corrected_file

    def write_and_run_other_job(*arguments, **options):
        monkeypatch.setattr(worker, "write_corrected_file", write)
        result = write(*arguments, **options)
        if other_job_fails:
            with pytest.raises(FilesFailed):
                apply(model, inputs[0], output_directory, tree="absent")
        else:
            assert get_statuses(apply(model, inputs[0], output_directory)) == ["written"]
        return result

    monkeypatch.setattr(worker, "write_corrected_file", write_and_run_other_job)
    assert get_statuses(apply(model, inputs[0], output_directory)) == ["written" if other_job_fails else "skipped"]
    assert sorted(path.name for path in output_directory.iterdir()) == ["a.root", "manifest.json"]
    assert "Photon_r9_corr" in read_tree(output_directory / "a.root").fields


@pytest.mark.parametrize("protocol", ["", "local://"])
def test_identical_concurrent_jobs_all_succeed(model, inputs, tmp_path, protocol):
    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(apply, model, inputs, f"{protocol}{tmp_path}/out") for _ in range(3)]
    assert [len(job.result().outputs) for job in jobs] == [2, 2, 2]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.root", "b.root", "manifest.json"]


@pytest.fixture
def download_url(inputs):
    """The URL of a server that takes the file's name from the parameter `files`, and a status from `status`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            query = parse_qs(urlsplit(self.path).query)
            if "status" in query:
                self.send_error(int(query["status"][0]))
                return
            content = inputs[0].with_name(query["files"][0]).read_bytes()
            start, stop = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
            body = content[int(start) : int(stop or len(content)) + 1]
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/download"
        server.shutdown()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_urls_that_differ_in_query_never_share_an_output(model, download_url, tmp_path):
    first, second = (f"{download_url}?files={name}&key=secret" for name in ("a.root", "b.root"))
    output_directory = tmp_path / "out"
    assert locations.expand_patterns([first, second, f"{first}&token=1"]) == [first, second]
    with pytest.raises(FlowmorphError, match="different queries") as in_one_run:
        apply(model, [first, second], output_directory)
    (output,) = apply(model, first, output_directory).outputs
    with pytest.raises(FlowmorphError, match="was made from another input") as in_two_runs:
        apply(model, second, output_directory)
    assert get_statuses(apply(model, first.replace("secret", "renewed"), output_directory)) == ["skipped"]
    assert len(read_tree(output)) == 20
    assert "secret" not in f"{in_one_run.value} {in_two_runs.value}"
    assert not any(b"secret" in path.read_bytes() for path in output_directory.iterdir())


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_http_error_is_not_read_as_absent(download_url):
    assert locations.get_file_type(f"{download_url}?status=404") is None
    with pytest.raises(FlowmorphError, match="403") as caught:
        locations.get_file_type(f"{download_url}?status=403&token=se%2Fcret")
    assert "cret" not in str(caught.value)


def test_truncated_token_is_redacted():
    url = "https://storage.invalid/a.root?authz=" + "secret" * 100
    assert locations.redact_secrets(f"failed ({url[:200]}).", url) == "failed (https://storage.invalid/a.root)."


def test_chunk_file_is_replaced_after_token_renewal(tmp_path):
    for query in ("file=a&authz=1", "file=a&authz=2", "file=b&authz=2"):
        metadata = {"dataset": "dy", "filename": f"https://storage.invalid/get?{query}", "entrystart": 0}
        write_chunk(tmp_path, metadata, {"x": np.zeros(3)})
    assert len(list(tmp_path.rglob("*.root"))) == 2


STORED_FRIEND_MACRO = """
void make() {
  for (int version : {0, 1}) {
    TFile file(version ? "new_kinematics.root" : "kinematics.root", "recreate");
    float pt, eta = 0.5;
    auto tree = new TTree("Kinematics", "");
    tree->Branch("Photon_pt", &pt), tree->Branch("Photon_eta", &eta);
    for (int i = 0; i < 50; ++i) pt = 30 + i + 40 * version, tree->Fill();
    tree->Write();
  }
  TFile file("main.root", "recreate");
  float r9 = 0.9, sieie = 0.01, hoe = 0.02;
  auto tree = new TTree("Events", "");
  tree->Branch("Photon_r9", &r9), tree->Branch("Photon_sieie", &sieie), tree->Branch("Photon_hoe", &hoe);
  for (int i = 0; i < 50; ++i) tree->Fill();
  tree->AddFriend("Kinematics", "kinematics.root");
  tree->Write();
}
"""


@pytest.mark.root
def test_rerun_is_redone_after_stored_friend_changes(model, tmp_path):
    (tmp_path / "make.C").write_text(STORED_FRIEND_MACRO)
    run_root("root", "-l", "-b", "-q", "make.C", cwd=tmp_path)
    run = partial(apply, model, tmp_path / "main.root")
    (output,) = run(tmp_path / "out").outputs
    stale = read_tree(output).Photon_r9_corr
    assert get_statuses(run(tmp_path / "out")) == ["skipped"]
    (tmp_path / "new_kinematics.root").replace(tmp_path / "kinematics.root")
    assert get_statuses(run(tmp_path / "out")) == ["written"]
    expected = read_tree(run(tmp_path / "fresh").outputs[0]).Photon_r9_corr
    assert arrays_equal(read_tree(output).Photon_r9_corr, expected)
    assert not arrays_equal(stale, expected)
    assert os.fsencode(tmp_path) not in output.read_bytes()
