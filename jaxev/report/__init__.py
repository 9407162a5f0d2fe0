"""Tables and storage."""
