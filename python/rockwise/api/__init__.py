"""What users call: fused functions, direct calls, tuning and the kernel constructors."""
