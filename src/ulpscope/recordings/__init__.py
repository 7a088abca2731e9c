"""What one real GPU did: the file format, the recorder and the shipped H100."""
