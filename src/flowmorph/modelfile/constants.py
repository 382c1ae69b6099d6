"""Constants of the flows. They are part of the file format: changing one changes the results of saved models."""

import math

TAIL_BOUND = 4.0  # the splines span this many standard deviations on each side of the predicted shift
CDF_BOUND = 6.0  # a latent value is clipped to this bound before the normal CDF, and the excess bypasses the CDF
MAX_ABS_VALUE = 3.4028234663852886e38  # the largest finite float32
FORBIDDEN_LOGIT = -70.0  # added to the logit of a mixture component that a constraint excludes
MIN_BIN = 1e-3  # the minimum width and height of a spline bin, as a fraction of the spline's span
MIN_SLOPE = 1e-3  # the minimum derivative at a spline knot
UNIT_SLOPE = math.log(math.expm1(1 - MIN_SLOPE))  # solves MIN_SLOPE + softplus(x) = 1
BASE_SCALE = 0.5  # the scale of the logistic base distribution of the jet flows' one-dimensional splines
