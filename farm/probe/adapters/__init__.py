"""One module for each framework, named after its package. Its `attach(package)` runs once the job has imported that."""
