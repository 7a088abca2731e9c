"""What a run did: its calls, events and flags, and how they are captured."""
