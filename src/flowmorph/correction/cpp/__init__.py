"""Generate the C++ of a correction, for exported headers and for RDataFrame."""
