"""Type aliases for NumPy arrays, by dtype."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BoolArray = NDArray[np.bool_]
FloatArray = NDArray[np.floating[Any]]
Float32Array = NDArray[np.float32]
Float64Array = NDArray[np.float64]
IndexArray = NDArray[np.intp]
Int32Array = NDArray[np.int32]
UInt8Array = NDArray[np.uint8]
UInt32Array = NDArray[np.uint32]
