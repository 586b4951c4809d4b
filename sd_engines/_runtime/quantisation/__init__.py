"""The quantisation of baked INT8 and FP8 engines: calibration, then the scales that they bake in."""
