"""What `Acceleration.report` says."""
