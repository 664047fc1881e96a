"""Turns stored rows into figures, warnings and diffs, as plain data. Nothing here prints or writes.

`metrics` defines every metric, and `slo` a limit on them. `batch`, `requests` and `runs` read results. `report` gives a
run's figures, with the `caveats` that the private `checks` found. `charts`, `diff` and `workload` build on those.
"""
