"""Running a sequence model chunk by chunk."""
