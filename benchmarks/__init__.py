"""Benchmarks. This is a regular package, so that the `benchmarks` package that Opacus installs cannot shadow it."""
