"""Number formats, rounding, summation orders, the tensor core and plans."""
