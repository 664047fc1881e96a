"""Turns stored rows into figures, warnings and diffs, as plain data. Nothing here prints or writes.

`metrics` names every metric, `measures` defines it, and `slo` limits it. `batch`, `requests` and `runs` read results.
`report` gives a run's figures, with the `caveats` that the private `checks` found. `charts`, `diff`, `explain`,
`capacity` and `compare` build on those. `workload` and `cache` need only a trace.
"""
