"""Histograms of simulation and data, their replica uncertainties, and the HTML page of a report."""
