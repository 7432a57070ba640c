"""What `run.py` measures: a module for each family of suites, and the workloads that they share."""
