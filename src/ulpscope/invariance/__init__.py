"""`batch_invariant()`: a sample gets the same bits alone and anywhere in any batch.

A library picks its kernel, and so its order of adding, from a call's shapes. Two means keep the
batch out of that choice. A kernel is only called at a shape that no batch can change (`tiles`,
`pointwise`), and a sum whose length padding can change is added in an order that zeros at either
end do not disturb (`sums`).
"""

from ulpscope.invariance.block import batch_invariant, kept_innermost

__all__ = ["batch_invariant", "kept_innermost"]
