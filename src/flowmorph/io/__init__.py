"""Input and output: files and awkward arrays to flat columns, and back."""
