"""An asyncio-native inference runtime on NVIDIA Triton's core."""

import os

# onnxruntime reads this when it is imported, and sends telemetry without it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
