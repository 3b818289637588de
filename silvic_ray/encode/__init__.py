"""Turn feature values into small integer codes, so that kernels know no model format."""
