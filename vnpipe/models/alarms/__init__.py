"""From a model's window scores to alarms: calibration, smoothing, segments and the threshold.

Importing this package's modules loads neither PyTorch nor SciPy.
"""
