"""The demo, and the synthetic sites that it, the tests and the benchmarks use."""
