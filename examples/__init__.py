"""Examples. This is a regular package, so that the `examples` package that Opacus installs cannot shadow it."""
