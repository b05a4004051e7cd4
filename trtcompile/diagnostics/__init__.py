"""Reports, verification and profiling."""
