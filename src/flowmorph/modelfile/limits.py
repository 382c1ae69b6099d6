"""Upper limits on the sizes in a config or a model file."""

# All model files.
MAX_FILE_BYTES = 512 << 20
MAX_HEADER_BYTES = 16 << 20
MAX_BINS = 32  # per spline
CHECK_ROWS = 64  # the exact number of stored rows on which an engine is verified

# Corrections.
MAX_FEATURES = 128
MAX_CONDITIONS = 32
MAX_HIDDEN = 256  # units per hidden layer
MAX_POINT_MASSES = 8  # per feature
MAX_GAPS = 3  # per coordinate
MAX_TERMS = 200  # per relation
MAX_REGIONS = 384
MAX_REPLICAS = 200
MAX_KNOTS = 16384  # per quantile table

# Jets.
MAX_PARTICLES = 150
MAX_LABELS = 32  # jet classes
MAX_TYPES = 64  # particle types
MAX_COUPLINGS = 32
MAX_BLOCKS = 8
MAX_JET_HIDDEN = 512
MAX_JET_WEIGHTS = 15_000_000  # a checkpoint stores up to 8 float32 per weight, and must not exceed MAX_FILE_BYTES
