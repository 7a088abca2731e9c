"""Matrix products and convolutions, whose every output is a dot product."""
