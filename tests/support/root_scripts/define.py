"""Run `FlowCorrector.define` for each job in a JSON file. This is a script because it needs ROOT's Python.

The file has {name: job}, and a job has these keys:

- `model`, `files`: required.
- `tree`, `threads`, `options`: the tree's name, the number of ROOT threads, and the options of `FlowCorrector`.
- `before`: RDataFrame calls to make before `define`, each as [method, *arguments].
- `keep`: the input columns to write to the snapshot `<name>.root`, beside the new ones.
- `vary`: a column whose sum is returned for each variation, including one of `Photon_pt`. There is no snapshot then.

The last line of output is {name: the new columns' names, the sums, or an error message}, as JSON.
"""

import json
import sys
from pathlib import Path

import ROOT

from flowmorph import FlowCorrector, FlowmorphError


def run_job(name, job):
    """Return the sums of a varied column, or the names of the new columns."""
    if job.get("threads") and not ROOT.IsImplicitMTEnabled():
        ROOT.EnableImplicitMT(job["threads"])
    frame = ROOT.RDataFrame(job.get("tree", "Events"), job["files"])
    for method, *arguments in job.get("before", ()):
        result = getattr(frame, method)(*arguments)
        if method == "Sum":
            result.GetValue()
        else:
            frame = result
    if "vary" in job:
        frame = frame.Vary("Photon_pt", "ROOT::RVec<ROOT::RVecF>{Photon_pt * 1.25f}", ["up"], "scale")
    old_columns = set(map(str, frame.GetColumnNames()))
    frame = FlowCorrector(job["model"], **job.get("options", {})).define(frame)
    if "vary" in job:
        sums = ROOT.RDF.Experimental.VariationsFor(
            frame.Define("as_double", f"ROOT::RVecD({job['vary']})").Sum("as_double")
        )
        return {str(key): sums[key] for key in sums.GetKeys()}
    new_columns = sorted(set(map(str, frame.GetColumnNames())) - old_columns)
    frame.Snapshot("Events", f"{name}.root", [*job.get("keep", ["event"]), *new_columns], lazy_options).GetValue()
    return new_columns


lazy_options = ROOT.RDF.RSnapshotOptions()
lazy_options.fLazy = True  # PyROOT reports an error inside an overloaded call as a TypeError
results = {}
for job_name, job_spec in json.loads(Path(sys.argv[1]).read_text()).items():
    try:
        results[job_name] = run_job(job_name, job_spec)
    except (FlowmorphError, ROOT.std.runtime_error) as error:
        results[job_name] = str(error)
print(json.dumps(results))
