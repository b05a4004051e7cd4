"""The profiler, the profile advisor and the command."""
