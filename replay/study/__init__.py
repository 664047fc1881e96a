"""Many runs of one trace: sweeps and A/B comparisons."""
