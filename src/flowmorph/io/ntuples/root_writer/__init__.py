"""Add branches to a TTree, or fields to an RNTuple, by appending records to a copy of the ROOT file.

uproot's writer does not suffice for this. In uproot 5.7.10, `add_branches` rejects trees with a `TBranchElement`,
with cluster ranges or with several baskets per branch, and `add_fields` rejects jagged fields. Writing a new tree
instead would recompress every branch, and drop those that uproot cannot write.
"""
