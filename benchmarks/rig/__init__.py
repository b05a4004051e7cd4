"""What the benchmarks share: models, peers, processes, clocks, records and tables."""
