"""Correct a whole fileset once on a dask cluster, and write a fileset of the corrected files.

    python processors/site_run.py fileset.json 'photons_{era}.safetensors' -o corrected

Run it again after a failure: finished files are skipped.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from distributed import Client, LocalCluster

import flowmorph


def make_cluster(workers: int) -> LocalCluster:
    """Put your site's cluster here, such as dask-jobqueue's HTCondorCluster (see docs/site.md)."""
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    return LocalCluster(n_workers=workers, threads_per_worker=1, **loopback)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fileset", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()

    try:
        with make_cluster(options.workers) as cluster, Client(cluster) as client:
            manifest = flowmorph.apply(options.models, options.fileset, options.output, client=client)
    except flowmorph.FlowmorphError as error:
        raise SystemExit(str(error)) from None
    print(manifest)

    corrected = {}
    for task, _ in manifest.files:
        metadata = dict(task.metadata)
        dataset = corrected.setdefault(metadata.pop("dataset"), {"files": {}, "metadata": metadata})
        dataset["files"][str(task.output)] = task.tree or "Events"
    (options.output / "corrected_fileset.json").write_text(json.dumps(corrected, indent=1))
