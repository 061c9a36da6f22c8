"""Index arithmetic and copying in numba: arrays in, arrays out."""
