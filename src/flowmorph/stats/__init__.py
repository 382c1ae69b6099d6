"""Two-sample statistics that training and validation share.

Functions take NumPy arrays, with weights that may be negative. A *pooled* array has the rows of the first sample
(simulation), followed by those of the second (data).

- `regions` searches the conditions for boxes in which the samples differ, and `region_tests` tests them.
- `significance` has the result type of every test, and the trials factor of a box.
- `two_sample` is the classifier test. It shares no code with the region search, so their blind spots differ.
"""
