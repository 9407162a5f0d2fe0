"""What a user calls, and the scheduling of the runs behind a call."""
