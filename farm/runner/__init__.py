"""What runs on a node: the actor that holds a stage's resources and supervises its command."""
