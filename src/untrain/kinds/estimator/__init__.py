"""scikit-learn estimators and pipelines, with those of XGBoost and LightGBM (docs/scikit-learn.md)."""
