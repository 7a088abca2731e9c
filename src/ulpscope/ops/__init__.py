"""The operations that an emulated GPU computes itself. `table.py` lists them."""
