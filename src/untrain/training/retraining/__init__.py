"""The built-in retraining: a function of the architecture, `base`, the retain set, a seed and a recipe."""
