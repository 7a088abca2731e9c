"""Running a model, and watching it, without changing it. What is seen goes into a trace."""
