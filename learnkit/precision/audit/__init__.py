"""Compare a half pass with an fp32 one, and pin the modules that half precision breaks."""
