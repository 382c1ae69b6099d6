"""Workers that `dask worker` starts, and workers that die."""

import os
import signal
import subprocess
import sys

import pytest

import flowmorph
from flowmorph import FilesFailed
from flowmorph.demo import write_toy_nanoaod

distributed = pytest.importorskip("distributed")
pytestmark = [
    pytest.mark.dask,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"),
]

# Replaces the work on a file, so that the workers need not compile an engine.
PRELOAD = """
import os, time
from flowmorph.correction.batch import tasks, worker

def run_task(task, correctors):
    if task.name == "fatal.root":
        time.sleep(0.2)  # until the other tasks run on this worker too
        os._exit(1)
    time.sleep(1)
    return tasks.Outcome("written", 1)

worker._run_task = run_task
"""


def start_cluster(**options):
    return distributed.LocalCluster(
        host="127.0.0.1",
        dashboard_address=None,
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0", "allowed_failures": 0},
        **options,
    )


def test_file_that_kills_its_worker_fails_alone(model, tmp_path):
    inputs = [tmp_path / name for name in ("a.root", "fatal.root", "z.root")]
    for path in inputs:
        write_toy_nanoaod(path, 5, data=False, seed=0)
    with (
        start_cluster(n_workers=1, threads_per_worker=3, preload=[PRELOAD]) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        pytest.raises(FilesFailed, match=r"fatal\.root: .*KilledWorker") as caught,
    ):
        flowmorph.apply(model, inputs, tmp_path / "out", client=client, is_data=False, progress=False)
    assert [outcome.status for _, outcome in caught.value.manifest.files] == ["written", "failed", "written"]


def test_unnamed_workers_spread_over_gpus():
    def select_device():
        from flowmorph.runtime import devices

        devices._count_gpus = lambda: 2
        return devices.get_torch_device_name("cuda")

    with start_cluster(n_workers=0) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        command = [sys.executable, "-m", "dask", "worker", cluster.scheduler_address, "--nworkers", "2"]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        with subprocess.Popen(command, start_new_session=True) as process:
            try:
                client.wait_for_workers(2, timeout=120)
                futures = [client.submit(select_device, workers=[worker], pure=False) for worker in client.nthreads()]
                assert sorted(client.gather(futures)) == ["cuda:0", "cuda:1"]
            finally:
                os.killpg(process.pid, signal.SIGKILL)
