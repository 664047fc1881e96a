"""Many runs of one trace in a folder that can be resumed: `ab` on several servers, `sweep` at several loads.

Others use `runner` to open a study, `ab` or `sweep` to make it, and `folder`. The rest is private.
"""
