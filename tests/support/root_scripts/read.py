"""Print branches as JSON, as ROOT itself reads them. Arguments: file, tree, friend file or "", branches."""

import json
import sys

import ROOT

path, tree_name, friend_path, *branches = sys.argv[1:]
file = ROOT.TFile.Open(path)
values = {branch: [] for branch in branches}
if file.GetKey(tree_name).GetClassName() == "ROOT::RNTuple":
    reader = ROOT.RNTupleReader.Open(tree_name, path)
    for branch in branches:
        view = reader.GetView["ROOT::RVec<float>"](branch)
        values[branch] = [list(view(entry)) for entry in range(reader.GetNEntries())]
        del view  # it must not outlive its reader
else:
    tree = file.Get(tree_name)
    if friend_path:
        tree.AddFriend(f"corrected={tree_name}", friend_path)
    # Draw and Scan read through TTreeFormula, which parses a dot as member access.
    formulas = {branch: ROOT.TTreeFormula("f", branch, tree) for branch in branches if "." not in branch}
    for entry in range(tree.GetEntries()):
        tree.GetEntry(entry)
        for branch in branches:
            if branch in formulas:
                values[branch].append([formulas[branch].EvalInstance(i) for i in range(formulas[branch].GetNdata())])
            else:
                values[branch].append(list(getattr(tree, branch)))
print(json.dumps(values))
