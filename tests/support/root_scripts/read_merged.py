"""Merge a file with itself as hadd does, and print a branch as RDataFrame reads it. Arguments: file, tree, branch."""

import json
import sys

import ROOT

path, tree, branch = sys.argv[1:]
ROOT.gErrorIgnoreLevel = ROOT.kError  # ROOT warns of each class without a dictionary, as it does for the input
merger = ROOT.TFileMerger(False, False)
merger.OutputFile("merged.root")
merger.AddFile(path, False)
merger.AddFile(path, False)
if not merger.Merge():
    sys.exit("the merge failed")
frame = ROOT.RDataFrame(tree, "merged.root").Alias("values", branch)
print(json.dumps([list(values) for values in frame.AsNumpy(["values"])["values"]], default=float))
