"""The guided tour, for talks."""
