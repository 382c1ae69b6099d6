"""A trained correction as plain data, and the map that it defines. Start reading at `transform.py`."""
