"""The papers' ablations. Each defines `get_sweep()`: a name for each run, and the fields that it changes."""
