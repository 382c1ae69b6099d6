"""`apply` on several files: overwrite protection, reruns, filesets, and a real dask cluster."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import awkward as ak
import hist
import pytest
import uproot
from coffea.nanoevents import NanoAODSchema
from coffea.processor import DaskExecutor, IterativeExecutor, Runner
from support.helpers import arrays_equal, read_tree, train_small_model

import flowmorph
from flowmorph import FilesFailed, FlowCorrector, FlowmorphError, toy
from flowmorph.demo import write_toy_nanoaod
from flowmorph.io.ntuples.root_writer import ttree_records
from flowmorph.processors import CorrectionHistograms
from flowmorph.runtime.cluster import connect

apply = partial(flowmorph.apply, progress=False)


@pytest.fixture
def inputs(toy_files, tmp_path):
    (tmp_path / "in").mkdir()
    return [shutil.copy(toy_files / "mc.root", tmp_path / "in" / name) for name in ("a.root", "b é:[1].root")]


@pytest.fixture(scope="module")
def other_model():
    mc, data = toy.photons(2000, 0, 1), toy.photons(2000, 3, 2)
    return train_small_model(mc, data, ["s4"], ["pt"], collection="Photon", steps=20)


def get_statuses(manifest):
    return [outcome.status for _, outcome in manifest.files]


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_rerun_rewrites_only_outdated_outputs(model, other_model, inputs, tmp_path):
    output_directory = tmp_path / "out"
    before = inputs[0].read_bytes()
    first = apply(model, inputs, output_directory)
    second = apply(model, tmp_path / "in" / "*.root", output_directory)
    assert get_statuses(first) == ["written"] * 2
    assert get_statuses(second) == ["skipped"] * 2
    assert first.summary == second.summary
    assert inputs[0].read_bytes() == before
    write_toy_nanoaod(inputs[1], 10, data=False, seed=9)
    assert get_statuses(apply(model, inputs, output_directory)) == ["skipped", "written"]
    os.truncate(output_directory / "a.root", 5000)
    assert get_statuses(apply(model, inputs, output_directory)) == ["written", "skipped"]
    assert get_statuses(apply(model, inputs, output_directory, apply_to="pt > 30")) == ["written"] * 2
    assert get_statuses(apply([model, other_model], inputs[0], output_directory)) == ["written"]
    entries = json.loads((output_directory / "manifest.json").read_text())["files"]
    actual = [(entry["input"], entry["entries"]) for entry in entries.values()]
    assert actual == [(str(inputs[0]), 3000), (str(inputs[1]), 10)]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[: len(content) // 2], "truncated"),
        (lambda content: content[:200_000] + bytes(40_000) + content[240_000:], "damaged"),
        (lambda content: content[:100] + b"\xff" * (len(content) - 100), "cannot be read"),
        (lambda content: b"", "empty"),
        (lambda content: b"<html>", "neither a ROOT nor a parquet file"),
    ],
)
def test_damaged_input_fails_alone(model, inputs, tmp_path, damage, message):
    inputs[0].write_bytes(damage(inputs[0].read_bytes()))
    with pytest.raises(FilesFailed, match=rf"a\.root: .*{message}") as caught:
        apply(model, inputs, tmp_path / "out")
    assert get_statuses(caught.value.manifest) == ["failed", "written"]
    assert list_names(tmp_path / "out") == [inputs[1].name, "manifest.json"]


@pytest.mark.slow
def test_full_disk_fails_only_the_affected_file(model_file, inputs, tmp_path):
    write_toy_nanoaod(inputs[1], 10, data=False, seed=9)
    limit = inputs[0].stat().st_size + 30_000  # enough for the copy, but not for its new baskets
    command = [sys.executable, "-m", "flowmorph", "apply", model_file, *inputs, "-o", tmp_path / "out"]
    limit_file_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (limit, limit))
    process = subprocess.run(command, preexec_fn=limit_file_size, capture_output=True, text=True, check=False)
    assert process.returncode == 1
    assert "a.root: cannot write" in process.stderr
    assert "Traceback" not in process.stderr
    assert list_names(tmp_path / "out") == [inputs[1].name, "manifest.json"]


def test_output_is_discarded_if_verification_fails(model, inputs, tmp_path, monkeypatch):
    add_baskets = ttree_records.BranchWriter.add_baskets

    def add_doubled_values(self, editor, values, edges):
        add_baskets(self, editor, 2 * values, edges)

    monkeypatch.setattr(ttree_records.BranchWriter, "add_baskets", add_doubled_values)
    with pytest.raises(FilesFailed, match="failed the check"):
        apply(model, inputs[0], tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


def test_apply_refuses_to_overwrite_inputs_and_foreign_files(model, inputs, toy_files, tmp_path):
    output_directory = tmp_path / "out"
    with pytest.raises(FlowmorphError, match="is one of the inputs"):
        apply(model, inputs, tmp_path / "in")
    (tmp_path / "link").symlink_to(tmp_path / "in")
    with pytest.raises(FlowmorphError, match="is one of the inputs"):
        apply(model, inputs, tmp_path / "link")
    output_directory.mkdir()
    for name in (inputs[1].name, "manifest.json"):
        shutil.copy(toy_files / "data.root", output_directory / name)
        with pytest.raises(FlowmorphError, match="exists and"):
            apply(model, inputs, output_directory)
        assert list_names(output_directory) == [name]
        (output_directory / name).unlink()


def test_inputs_with_equal_names_get_subdirectories(model, tmp_path):
    files = [tmp_path / directory / "0000" / "nano.root" for directory in ("dy", "tt")]
    for seed, path in enumerate(files):
        path.parent.mkdir(parents=True)
        write_toy_nanoaod(path, 10 + seed, data=False, seed=seed)
    outputs = apply(model, files, tmp_path / "out").outputs
    assert outputs == [tmp_path / "out" / path.relative_to(tmp_path) for path in files]
    assert [len(read_tree(path)) for path in outputs] == [10, 11]
    apply(model, files[0], tmp_path / "one by one")
    with pytest.raises(FlowmorphError, match="was made from another input"):
        apply(model, files[1], tmp_path / "one by one")


def test_two_models_give_equal_results_in_one_or_two_passes(model, other_model, inputs, tmp_path):
    (both,) = apply([model, other_model], inputs[0], tmp_path / "both").outputs
    (first,) = apply(model, inputs[0], tmp_path / "first").outputs
    (second,) = apply(other_model, first, tmp_path / "second").outputs
    assert {"Photon_r9_corr", "Photon_s4_corr"} <= set(read_tree(both).fields)
    assert arrays_equal(read_tree(both), read_tree(second))
    for models, source, message in (([model, model], inputs[0], "two models"), (model, first, "corrected already")):
        with pytest.raises(FilesFailed, match=message):
            apply(models, source, tmp_path / "twice")


def test_fileset_metadata_selects_the_model(model, other_model, inputs, toy_files, tmp_path):
    model.save(tmp_path / "m_2022.safetensors")
    other_model.save(tmp_path / "m_2023.safetensors")
    fileset = {
        "old": {"files": {"in/a.root": {"object_path": "Events", "steps": [[0, 3000]]}}, "metadata": {"era": 2022}},
        "new": {"files": [str(inputs[1])], "treename": "Events", "metadata": {"era": "2023"}},
        "real": {"files": {str(toy_files / "mc.root"): "Events"}, "metadata": {"era": 2022, "isMC": False}},
    }
    (tmp_path / "fileset.json").write_text(json.dumps(fileset), encoding="utf-8-sig")
    manifest = apply(tmp_path / "m_{era}.safetensors", tmp_path / "fileset.json", tmp_path / "out")
    old, new, real = map(read_tree, manifest.outputs)
    assert "Photon_r9_corr" in old.fields
    assert "Photon_r9_corr" not in new.fields
    assert arrays_equal(real.Photon_r9_corr, real.Photon_r9)
    assert manifest.summary.datasets["real"].real_data == ak.count(real.Photon_r9)
    with pytest.raises(FlowmorphError, match=r"'old' has no metadata 'eras'\. Did you mean 'era'"):
        apply(tmp_path / "m_{eras}.safetensors", tmp_path / "fileset.json", tmp_path / "out")


class RangeHandler(SimpleHTTPRequestHandler):
    def do_GET(self):
        content = (self.directory / self.path.partition("?")[0][1:]).read_bytes()
        start, stop = self.headers.get("Range", "bytes=0-")[6:].split("-")
        body = content[int(start) : int(stop or len(content)) + 1]
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_url_token_is_not_stored(model, toy_files, tmp_path):
    class Handler(RangeHandler):
        def setup(self):
            super().setup()
            self.directory = toy_files

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (output,) = apply(model, f"http://127.0.0.1:{server.server_port}/mc.root?token=secret", tmp_path).outputs
        server.shutdown()
    assert output.name == "mc.root"
    assert arrays_equal(
        read_tree(output).Photon_r9_corr, FlowCorrector(model)(read_tree(toy_files / "mc.root")).Photon_r9_corr
    )
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.iterdir())


def test_attach_friend_finds_the_friend_of_each_runner_chunk(model, toy_files, tmp_path):
    apply(model, toy_files / "mc.root", tmp_path, friend=True)
    with uproot.open(tmp_path / "mc.root") as friend:
        assert {"run", "event", "nPhoton", "Photon_r9_corr"} <= set(friend["Events"].keys())
        assert "Photon_r9" not in friend["Events"]

    def count_equal_values(events):
        actual = flowmorph.attach_friend(events, tmp_path)
        expected = FlowCorrector(model)(events)
        return {"equal_count": int(ak.sum(actual.Photon.hoe_corr == expected.Photon.hoe_corr))}

    runner = Runner(IterativeExecutor(status=False), schema=NanoAODSchema, chunksize=1000)
    result = runner({"mc": {"files": {str(toy_files / "mc.root"): "Events"}}}, processor_instance=count_equal_values)
    assert result["equal_count"] == ak.sum(read_tree(toy_files / "mc.root").nPhoton)


@pytest.fixture(scope="module")
def large_inputs(model, tmp_path_factory):
    """The glob of inputs that take long enough to interrupt, and the results of a serial run by file name."""
    directory = tmp_path_factory.mktemp("large_inputs")
    for seed in range(12):
        write_toy_nanoaod(directory / f"nano_{seed}.root", 60_000, data=False, seed=seed)
    serial = apply(model, directory / "*.root", directory / "serial").outputs
    return directory / "*.root", {path.name: read_tree(path, branches=["Photon_hoe_corr"]) for path in serial}


def check_outputs(directory, expected, *, complete=True):
    """Compare each existing output with `expected`, and return their number."""
    paths = sorted(directory.glob("*.root"))
    assert all(arrays_equal(read_tree(path, branches=["Photon_hoe_corr"]), expected[path.name]) for path in paths)
    if complete:
        assert list_names(directory) == sorted([*expected, "manifest.json"])
    return len(paths)


def wait_for_finished_and_partial_files(directory):
    deadline = time.monotonic() + 120
    while not (list(directory.glob("*.root")) and list(directory.glob(".*.partial"))):
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.dask
@pytest.mark.slow
def test_apply_on_cluster_survives_killed_worker(model, large_inputs, toy_files, tmp_path):
    pytest.importorskip("distributed")
    import psutil

    pattern, expected = large_inputs
    with connect(2, None) as client:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        connections = [connection for process in processes for connection in process.net_connections()]
        assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {"127.0.0.1"}
        apply(model, pattern, tmp_path / "undisturbed", scheduler=client.scheduler.address)
        check_outputs(tmp_path / "undisturbed", expected)

        processor = CorrectionHistograms(
            FlowCorrector(model), reweight=False, axes={"r9": hist.axis.Regular(999, 0, 1)}
        )
        fileset = {"mc": {"files": {str(toy_files / "mc.root"): "Events"}}}
        executors = DaskExecutor(client=client, status=False), IterativeExecutor(status=False)
        results = [
            Runner(executor, schema=NanoAODSchema, chunksize=700)(fileset, processor_instance=processor)
            for executor in executors
        ]
        assert results[0] == results[1]
        assert results[0]["summary"].counts.corrected > 3000

        worker_pid = min(client.run(os.getpid).values())

        def kill_worker():
            wait_for_finished_and_partial_files(tmp_path / "out")
            os.kill(worker_pid, signal.SIGKILL)

        kill_thread = threading.Thread(target=kill_worker)
        kill_thread.start()
        apply(model, pattern, tmp_path / "out", client=client)
        kill_thread.join()
        assert worker_pid not in client.run(os.getpid).values()
    check_outputs(tmp_path / "out", expected)


@pytest.mark.dask
@pytest.mark.slow
def test_rerun_finishes_killed_job(model_file, large_inputs, tmp_path):
    pytest.importorskip("distributed")
    pattern, expected = large_inputs
    command = [sys.executable, "-m", "flowmorph", "apply", model_file, pattern, "-o", tmp_path, "--workers", "2", "-q"]
    with subprocess.Popen(command, start_new_session=True) as job:
        try:
            wait_for_finished_and_partial_files(tmp_path)
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    finished_count = check_outputs(tmp_path, expected, complete=False)
    assert 0 < finished_count < len(expected)
    rerun = subprocess.run(command, capture_output=True, text=True, check=True)
    assert f"{len(expected) - finished_count} files written, {finished_count} already finished" in rerun.stdout
    check_outputs(tmp_path, expected)
