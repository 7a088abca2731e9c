"""What the Diagnose page computes: a verdict on two outputs, their plan, and the examples."""
