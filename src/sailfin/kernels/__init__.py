"""Kernels by device. They know no format: `segments` gives them all one regular form."""
