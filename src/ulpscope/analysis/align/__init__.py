"""Which tensor on one side is which on the other. What is left over is a finding."""
