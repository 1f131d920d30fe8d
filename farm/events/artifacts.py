"""What was found in the checkpoints and outputs that a stage left."""
