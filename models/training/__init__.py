"""What `dsource train` does: settings, checkpoints and the loop. Nothing here is public."""
