"""What common.cuh calls each floating-point type."""

TYPE_NAMES = {"float32": "float", "float16": "Half", "bfloat16": "BFloat16"}
