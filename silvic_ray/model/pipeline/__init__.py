"""The steps that scikit-learn runs before a forest, and the calibration that it runs after."""
