"""One module for each scenario, which exports its `VIEW`."""
