"""Number formats, summation orders, the tensor core and plans. Nothing here uses torch."""
