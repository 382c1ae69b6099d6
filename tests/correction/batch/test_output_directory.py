"""The output directory: its layout, reruns, concurrent jobs, and remote storage."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import awkward as ak
import fsspec
import pytest
import uproot
from fsspec.implementations.memory import MemoryFileSystem
from support.helpers import arrays_equal, open_nanoevents, read_tree
from support.xrootd_servers import run_server

import flowmorph
from flowmorph import FilesFailed, FlowCorrector, FlowmorphError
from flowmorph.cli import main
from flowmorph.correction.batch import output_metadata, worker
from flowmorph.correction.batch.manifest import Manifest
from flowmorph.correction.batch.output_paths import assign_output_names
from flowmorph.correction.batch.tasks import Outcome, Task
from flowmorph.demo import write_toy_nanoaod
from flowmorph.io import atomic_upload

apply = partial(flowmorph.apply, progress=False)


def write_inputs(directory, *names, events=20):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        write_toy_nanoaod(directory / name, events, data=False, seed=len(list(directory.rglob("*.root"))))
    return [directory / name for name in names]


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def read_manifest_entries(directory):
    return json.loads((directory / "manifest.json").read_text())["files"]


def get_statuses(manifest):
    return [outcome.status for _, outcome in manifest.files]


def test_input_directory_maps_to_same_subdirectory_in_every_run(model, tmp_path):
    source = tmp_path / "in"
    output_directory = tmp_path / "out"
    write_inputs(source, "dy/nano_0.root", "dy/nano_1.root", "dy/nano_2.root", "tt/nano_0.root", "tt/nano_1.root")
    apply(model, source / "*/*.root", output_directory)
    assert list_files(output_directory) == sorted([*list_files(source), "manifest.json"])
    write_inputs(source, "tt/nano_2.root", "ww/other.root")
    assert get_statuses(apply(model, source / "*/*.root", output_directory)).count("written") == 2
    write_inputs(source, "dy/nano_3.root")
    assert get_statuses(apply(model, source / "dy/*.root", output_directory)) == ["skipped"] * 3 + ["written"]
    assert list_files(output_directory) == sorted([*list_files(source), "manifest.json"])
    assert sorted(read_manifest_entries(output_directory)) == list_files(source)


@pytest.mark.parametrize(
    ("inputs", "input_by_output", "expected"),
    [
        ("/x/dy/a /y/tt/b", {}, "a b"),
        ("/x/dy/0/a /x/dy/1/b /x/tt/0/A", {}, "dy/0/a dy/1/b tt/0/A"),
        ("/x/a /x/old/a", {}, "a old/a"),
        ("/x/dy/a /x/dy/b /x/tt/a", {"a": "/x/dy/a"}, "a b tt/a"),
        ("root://one//d/a?authz=t root://two//d/a", {}, "one/d/a two/d/a"),
    ],
)
def test_output_names_keep_the_shortest_distinct_suffix(inputs, input_by_output, expected):
    assert assign_output_names(inputs.split(), input_by_output) == expected.split()


def test_output_names_raise_if_recorded_directories_collide():
    with pytest.raises(FlowmorphError, match="/dy/a and /tt/a would both be written as a"):
        assign_output_names(["/dy/a", "/tt/a", "/tt/b"], {"a": "/dy/a", "b": "/tt/b"})


def test_manifest_with_name_outside_directory_is_rejected(model, tmp_path):
    (source,) = write_inputs(tmp_path / "in", "a.root")
    (tmp_path / "manifest.json").write_text(
        json.dumps({"flowmorph_manifest": 1, "files": {"../a": {"input": str(source)}}})
    )
    with pytest.raises(FlowmorphError, match="flowmorph did not write it"):
        apply(model, source, tmp_path)


@pytest.fixture
def multi_tree_file(toy_files, tmp_path):
    events = read_tree(toy_files / "mc.root")[:50]
    photons = ak.zip({name[7:]: events[name] for name in events.fields if name.startswith("Photon_")})
    with uproot.recreate(tmp_path / "trees.root") as file:
        for name in ("nominal", "scale_up", "DF_1/tracks", "DF_2/tracks"):
            file.mktree(name, {"Photon": photons.type.content}).extend({"Photon": photons})
    return tmp_path / "trees.root"


def list_corrected_trees(path):
    with uproot.open(path) as file:
        return {name for name in file.keys(filter_classname="TTree", cycle=False) if "Photon_r9_corr" in file[name]}


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"tree": "nominal"}, {"tree": "scale_up"}, "would drop Photon_r9_corr, .* from the tree 'nominal'"),
        ({}, {"friend": True}, "a friend would replace the full copy"),
        ({"variations": True}, {}, "would drop Photon_r9_corrDown"),
    ],
)
def test_rerun_that_would_drop_branches_fails(model, multi_tree_file, tmp_path, first, second, message):
    run = partial(apply, model, multi_tree_file, tmp_path / "out", tree="nominal", is_data=False)
    (output,) = run(**first).outputs
    before = output.read_bytes()
    with pytest.raises(FilesFailed, match=message):
        run(**second)
    assert output.read_bytes() == before
    assert read_manifest_entries(tmp_path / "out")["trees.root"]["status"] == "written"
    assert list_files(tmp_path / "out") == ["manifest.json", "trees.root"]


def test_metadata_with_branch_list_is_migrated(model, multi_tree_file, tmp_path, monkeypatch):
    """flowmorph 0.1.0 stored "branches" as a list, for one tree."""
    run = partial(apply, model, multi_tree_file, tmp_path / "out", is_data=False)
    run(tree="nominal")
    read = output_metadata.read_output_metadata
    old_items = {"branches": ["Photon_r9_corr"], "tree": "nominal", "version": "0.1"}
    monkeypatch.setattr(output_metadata, "read_output_metadata", lambda location: read(location) | old_items)
    with pytest.raises(FilesFailed, match="from the tree 'nominal'"):
        run(tree="scale_up")
    assert get_statuses(run(tree="nominal")) == ["written"]


def test_apply_corrects_several_trees_and_patterns(model, model_file, multi_tree_file, tmp_path):
    apply(model, multi_tree_file, tmp_path / "out", tree="nominal", friend=True, is_data=False)
    command = ["apply", str(model_file), str(multi_tree_file), "--simulation", "-o", str(tmp_path / "out")]
    assert main([*command, "--tree", "nominal", "--tree", "DF_*/tracks"]) == 0
    assert list_corrected_trees(tmp_path / "out" / "trees.root") == {"nominal", "DF_1/tracks", "DF_2/tracks"}
    inputs = [f"{multi_tree_file}:nominal", f"{multi_tree_file}:scale_up"]
    (output,) = apply(model, inputs, tmp_path / "two", is_data=False).outputs
    assert list_corrected_trees(output) == {"nominal", "scale_up"}


@pytest.mark.parametrize("remote", [False, True])
def test_manifest_lists_all_concurrent_jobs(tmp_path, remote):
    directory = f"local://{tmp_path}" if remote else str(tmp_path)

    def save_manifest(index):
        task = Task(f"/in/{index}.root", directory, f"{index}.root", (), False, None, {})
        Manifest([(task, Outcome("written", 1))]).save(directory)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(save_manifest, range(60)))
    assert len(read_manifest_entries(tmp_path)) == 60
    assert list_files(tmp_path) == ["manifest.json"]


def test_stale_lock_is_deleted(model, tmp_path, monkeypatch):
    monkeypatch.setattr(atomic_upload, "LOCK_TIMEOUT_SECONDS", 0.2)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / ".manifest.json.0123abcd.lock").touch()
    apply(model, write_inputs(tmp_path, "a.root"), tmp_path / "out")
    assert list_files(tmp_path / "out") == ["a.root", "manifest.json"]


def test_output_created_by_another_job_during_write_is_not_overwritten(model, tmp_path, monkeypatch):
    first, second = write_inputs(tmp_path, "dy/a.root", "tt/a.root")
    (other_output,) = apply(model, second, tmp_path / "other").outputs
    write = worker.write_corrected_file

    def write_and_copy_other_output(*arguments, **options):
        result = write(*arguments, **options)
        shutil.copy(other_output, tmp_path)
        return result

    monkeypatch.setattr(worker, "write_corrected_file", write_and_copy_other_output)
    with pytest.raises(FilesFailed, match="was made from another input"):
        apply(model, first, tmp_path)
    assert (tmp_path / "a.root").read_bytes() == other_output.read_bytes()


def test_file_url_output_is_a_local_directory(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    apply(model, write_inputs(tmp_path, "a.root"), (tmp_path / "my out").as_uri())
    assert list_files(tmp_path) == ["a.root", "my out/a.root", "my out/manifest.json"]


@pytest.mark.parametrize("output", ["nowhere://a/b", "a.root"])
def test_invalid_output_location_raises(model, tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FlowmorphError, match=r"Protocol not known|is a file, not a directory"):
        apply(model, write_inputs(tmp_path, "a.root"), output)
    assert list_files(tmp_path) == ["a.root"]


class NoRenameFileSystem(MemoryFileSystem):
    protocol = "norename"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.replace("norename://", "memory://"))

    def mv(self, *_, **__):
        raise NotImplementedError


@pytest.fixture
def memory():
    fsspec.register_implementation("norename", NoRenameFileSystem, clobber=True)
    yield fsspec.filesystem("memory")
    MemoryFileSystem.store.clear()


@pytest.mark.parametrize("protocol", ["memory", "norename"])
def test_apply_writes_to_fsspec_url(model, memory, tmp_path, protocol):
    inputs = write_inputs(tmp_path, "dy/a.root", "tt/a.root")
    output_directory = f"{protocol}://store/out"
    assert apply(model, inputs, output_directory).outputs == [
        f"{output_directory}/dy/a.root",
        f"{output_directory}/tt/a.root",
    ]
    assert get_statuses(apply(model, inputs, output_directory + "/")) == ["skipped"] * 2
    assert memory.find("/store") == [f"/store/out/{name}" for name in ("dy/a.root", "manifest.json", "tt/a.root")]
    assert arrays_equal(read_tree("memory://store/out/tt/a.root"), FlowCorrector(model)(read_tree(inputs[1])))
    memory.pipe("/store/out/b.root", b"mine")
    with pytest.raises(FlowmorphError, match="not an intact file that flowmorph wrote"):
        apply(model, write_inputs(tmp_path, "b.root"), output_directory)


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("name", ["a.root", "manifest.json"])
def test_interrupted_upload_without_rename_is_not_treated_as_finished(
    model, memory, tmp_path, monkeypatch, name, killed
):
    inputs = write_inputs(tmp_path, "a.root")
    copy = shutil.copyfileobj
    delete_file = atomic_upload._delete_file

    def delete_only_locks(location):
        if location.endswith(".lock"):
            delete_file(location)

    def copy_partly(source, target, *_):
        if not target.path.endswith(f"/{name}"):
            return copy(source, target)
        target.write(source.read(100))
        raise ConnectionError("connection reset")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfileobj", copy_partly)
        if killed:  # a killed job deletes no partial files
            patch.setattr(atomic_upload, "_delete_file", delete_only_locks)
        with pytest.raises(FlowmorphError, match="connection reset"):
            apply(model, inputs, "norename://out")
    assert memory.exists(f"/out/{name}") == killed
    assert get_statuses(apply(model, inputs, "norename://out")) == ["written" if name == "a.root" else "skipped"]
    assert memory.find("/out") == ["/out/a.root", "/out/manifest.json"]
    assert "Photon_r9_corr" in read_tree("memory://out/a.root").fields


@pytest.fixture(scope="module")
def xrootd():
    """The URL of a real server, and the directory that it serves."""
    with run_server() as storage:
        yield storage.url, storage.directories[0]


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.root
@pytest.mark.slow
def test_apply_on_xrootd_does_not_reveal_token(model, xrootd, capsys, model_file):
    url, served_directory = xrootd
    inputs = write_inputs(served_directory / "in", "dy/a.root", "tt/a.root")
    token = "?authz=Bearer%20secret/1"
    output_directory = f"{url}/store/out{token}"
    assert get_statuses(apply(model, [f"{url}/in/dy/*.root", f"{url}/in/dy/a.root{token}"], f"{url}/plain")) == [
        "written"
    ]
    assert get_statuses(apply(model, f"{url}/in/dy/a.root{token}", f"{url}/plain")) == ["skipped"]
    for options, status in (({}, "written"), ({}, "skipped"), ({"variations": True}, "written")):
        assert (
            get_statuses(apply(model, f"{url}/in/*/*.root{token}", output_directory, friend=True, **options))
            == [status] * 2
        )
    assert list_files(served_directory / "store/out") == ["dy/a.root", "manifest.json", "tt/a.root"]
    events = open_nanoevents(inputs[1], metadata={"filename": f"{url}/in/tt/a.root"})
    expected = FlowCorrector(model, variations=True)(events)
    assert arrays_equal(flowmorph.attach_friend(events, output_directory).Photon.r9_corrUp, expected.Photon.r9_corrUp)

    assert (
        main(
            [
                "apply",
                str(model_file),
                f"{url}/in/**/*.root{token}",
                f"{url}/in/gone.root{token}",
                "-o",
                output_directory,
            ]
        )
        == 1
    )
    printed = "".join(capsys.readouterr())
    assert "gone.root" in printed
    assert "would drop" in printed
    assert "secret" not in printed
    assert not any(b"secret" in path.read_bytes() for path in (served_directory / "store").rglob("*.*"))


@pytest.mark.dask
@pytest.mark.slow
def test_local_cluster_restores_environment_and_signal_mask(model, tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    before = dict(os.environ)
    assert get_statuses(apply(model, write_inputs(tmp_path, "a.root"), tmp_path / "out", workers=2)) == ["written"]
    assert dict(os.environ) == before
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, ())


@pytest.mark.parametrize("phase", ["starting", "working"])
@pytest.mark.dask
@pytest.mark.slow
def test_sigint_with_workers_prints_one_line_and_cleans_up(model_file, tmp_path, phase):
    psutil = pytest.importorskip("psutil")
    (first,) = write_inputs(tmp_path / "in", "0.root", events=30_000)
    for index in range(1, 200):
        os.link(first, tmp_path / "in" / f"{index}.root")
    output_directory = tmp_path / "out"
    command = [
        sys.executable,
        "-m",
        "flowmorph",
        "apply",
        model_file,
        tmp_path / "in/*",
        "-o",
        output_directory,
        "--workers",
        "2",
        "-q",
    ]
    terminal_options = {"start_new_session": True, "preexec_fn": partial(signal.signal, signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, **terminal_options) as job:
        children = psutil.Process(job.pid).children
        wait_until(
            lambda: len(children()) == 3 and (phase == "starting" or len(list(output_directory.glob("*.root"))) > 4),
            job,
        )
        child_processes = children()
        os.killpg(job.pid, signal.SIGINT)
        _, stderr = job.communicate(timeout=60)
        assert stderr.decode() == "flowmorph: interrupted\n"
        assert job.returncode == 130
    assert all(child.status() == "zombie" for child in psutil.wait_procs(child_processes, timeout=1)[1])
    assert not list(output_directory.glob(".*"))
    if phase == "working":
        assert set() < set(read_manifest_entries(output_directory)) < set(list_files(output_directory))
